"""One rule for each family of operators, from sampled formulas to a tensor."""
