# @package _global_
# ImageNet's ResNet18 as an optimised, stripped TVM library, with crops of free photographs as data.
demo: resnet18
judge: resnet50.a1_in1k
surrogate: resnet50.a1_in1k
data:
  limit: 64
  layout: nchw
  bgr: false
  scale: 1
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
