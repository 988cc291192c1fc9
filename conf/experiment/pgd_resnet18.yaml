# @package _global_
# Do examples made on the recovered ResNet18 fool its binary?
defaults:
  - override /attack: pgd
  - override /demo: resnet18
