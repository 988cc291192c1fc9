# @package _global_
# A small digit classifier, trained and compiled on first use, with the digits that it never saw as data.
demo: digits
data:
  limit: 1000
  layout: nchw
  scale: 1
  mean: 0
  std: 1
