# Images of each class, from the weights alone (Yin et al., 2020).
name: deepinversion
kind: inversion
classes: 16  # how many to draw, or a list of numbers or names
batch_size: 16
coarse_steps: 380  # at half size, if the image is large and the network takes it
fine_steps: 70
prior_weight: 8.0
smoothness: 12.0
