# Projected gradient descent (Madry et al., 2018).
name: pgd
_target_: art.attacks.evasion.ProjectedGradientDescentPyTorch
eps: auto  # 8/255, or with norm 2 a budget that suits the image size
norm: inf
target_class: null
step: 0.25  # as a share of eps
max_iter: auto  # 10 for a classifier, and 40 for other kinds
margin: auto  # an input stops once it has succeeded by this much; null takes every step
