"""TVM's containers. They give the order of the calls and the tensors' shapes, and never an operator."""
