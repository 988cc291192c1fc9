"""Knowledge stealing: images synthesised from the weights, and a student taught on them."""
