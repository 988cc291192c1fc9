"""Integer arithmetic on quantised tensors, as formulas over their levels."""
