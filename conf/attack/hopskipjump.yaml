# A walk along the decision boundary, from the binary's top class alone (Chen et al., 2020).
name: hopskipjump
_target_: art.attacks.evasion.HopSkipJump
access: labels
queries: 1000  # for each image
eps: auto  # 8/255, or with norm 2 a budget that suits the image size
norm: inf
max_iter: ${.queries}
init_eval: 25
max_eval: 500
