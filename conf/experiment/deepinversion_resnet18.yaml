# @package _global_
# What does a ResNet18 binary give away about its classes?
defaults:
  - override /attack: deepinversion
  - override /demo: resnet18
