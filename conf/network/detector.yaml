# goal=hide or goal=fabricate.
kind: detector
threshold: null  # the score at which a detection counts
decoder: null  # ssd, retinaface, blazeface, yolo, or your own module.function
output: null  # the one that holds the scores, if no decoder fits
elements: null  # and which of its channels
