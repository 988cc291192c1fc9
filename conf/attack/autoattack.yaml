# An ensemble with no step size to tune (Croce and Hein, 2020). Each member gets what the earlier ones left.
name: autoattack
_target_: btdsec.attacks.evasion.adapters.auto_attack
eps: auto  # 8/255, or with norm 2 a budget that suits the image size
norm: inf
max_iter: 30
square_iter: 300
