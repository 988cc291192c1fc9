# goal=shift, goal=raise or goal=lower.
kind: regressor
output: null
elements: null
shift: null  # in the output's own units
