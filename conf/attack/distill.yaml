# A fresh student, taught on synthesised images alone.
name: distill
kind: distillation
rounds: 10
images: 256  # synthesised in each round
synthesis_steps: 30
training_steps: 120  # in each round
width: 16  # of the student's first layer
baselines: true  # also a student taught on noise, and one from ART's query-only extraction
