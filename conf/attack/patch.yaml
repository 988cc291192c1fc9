# One square sticker for all images, at the best of a few random places and angles (Brown et al., 2017).
name: patch
_target_: btdsec.attacks.evasion.adapters.Patch
universal: true
eps: null
area: 0.1  # the share of each image that may change
target_class: null
steps: 150
learning_rate: 0.1
rotation_max: 10.0
