# goal=miss, or attack.target_class to hit one class.
kind: classifier
output: null
elements: null
threshold: null  # only where one score stands for two classes
