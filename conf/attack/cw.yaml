# The least L2 change (Carlini and Wagner, 2017).
name: cw
_target_: art.attacks.evasion.CarliniL2Method
minimal: true
eps: null
norm: inf
target_class: null
batch_size: 1  # ART takes one gradient of the whole batch for each class in it
confidence: 0.2
initial_const: 50.0  # ART returns the clean image if its search for this constant ends too low
binary_search_steps: 1  # more steps find smaller changes
max_iter: 6
learning_rate: 0.01
