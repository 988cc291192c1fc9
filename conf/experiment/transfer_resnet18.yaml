# @package _global_
# What did decompiling buy?
defaults:
  - override /attack: compare
  - override /demo: resnet18

data:
  limit: 64

attack:
  inputs: 16
