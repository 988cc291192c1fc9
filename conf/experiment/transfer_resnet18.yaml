# @package _global_
# What did decompiling buy?
defaults:
  - override /attack: compare
  - override /demo: resnet18

data:
  limit: 24  # noise flips about a third, which are left out
