"""Functions of functions: gradients, fusion and row updates, built on the operators."""
