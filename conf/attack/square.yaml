# Random search with square changes, from the binary's scores alone (Andriushchenko et al., 2020).
name: square
_target_: art.attacks.evasion.SquareAttack
access: scores
queries: 500  # for each image
eps: auto  # 8/255, or with norm 2 a budget that suits the image size
norm: inf
max_iter: ${.queries}
p_init: 0.1
