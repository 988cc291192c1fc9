# @package _global_
# Does quantisation protect a network from gradient attacks?
defaults:
  - override /attack: pgd
  - override /demo: digits_int8
