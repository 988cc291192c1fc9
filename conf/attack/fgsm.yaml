# One gradient step (Goodfellow et al., 2015).
name: fgsm
_target_: art.attacks.evasion.FastGradientMethod
eps: auto  # 8/255, or with norm 2 a budget that suits the image size
norm: inf
target_class: null
