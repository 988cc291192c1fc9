# goal=mislabel or goal=erase.
kind: segmenter
output: null
share: null  # of the pixels to mislabel, or of the class to erase
erased: null
threshold: null  # only where a pixel has one score
