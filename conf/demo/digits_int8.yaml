# @package _global_
# The digit classifier, quantised to 8 bits before it is compiled.
demo: digits_int8
data:
  limit: 200
  layout: nchw
  scale: 1
  mean: 0
  std: 1
