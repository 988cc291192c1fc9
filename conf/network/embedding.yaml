# goal=dodge or goal=impersonate.
kind: embedding
output: null
elements: null
threshold: null  # the cosine at which two embeddings match
false_accept_rate: null  # sets the threshold from a folder for each person
