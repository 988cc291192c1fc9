# @package _global_
# Does a digit classifier's binary resist better once it is fine-tuned and patched?
defaults:
  - override /demo: digits

task: harden
attack:
  eps: 16/255
harden:
  steps: 500
