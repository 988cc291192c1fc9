"""A tensor's formulas at chosen elements."""
