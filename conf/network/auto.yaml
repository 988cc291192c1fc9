# The kind is proposed from the recovered graph, and the report says why.
kind: null
