# The same images, attacked with noise, through a surrogate, by queries alone and through the recovered network.
defaults:
  - pgd@gradient
  - square@query
  - _self_

name: compare
kind: comparison
eps: [1/255, 2/255, 4/255]
hard: true  # leave out the inputs that noise fools
inputs: null  # and take at most this many of the others
query:
  queries: 100
