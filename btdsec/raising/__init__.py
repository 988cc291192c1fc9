"""From the formulas of a kernel's elements to operators with dimensions and weights."""
