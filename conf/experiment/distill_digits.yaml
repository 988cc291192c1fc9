# @package _global_
# Can a digit classifier be copied with no data?
defaults:
  - override /attack: distill
  - override /demo: digits
