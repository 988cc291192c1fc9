# Steps to the nearest linearised decision boundary (Moosavi-Dezfooli et al., 2016).
name: deepfool
_target_: art.attacks.evasion.DeepFool
minimal: true
eps: null
norm: inf
batch_size: 1  # ART tries the nearest classes of every image in a batch on all of them
epsilon: 0.02  # the overshoot
nb_grads: 4
max_iter: 10
