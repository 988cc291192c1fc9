# Steps to the nearest linearised decision boundary (Moosavi-Dezfooli et al., 2016).
name: deepfool
_target_: btdsec.attacks.evasion.adapters.DeepFool
minimal: true
eps: null
norm: inf
batch_size: 1
epsilon: 0.02  # the overshoot
nb_grads: 5  # how many of the likeliest classes to consider
max_iter: 10
