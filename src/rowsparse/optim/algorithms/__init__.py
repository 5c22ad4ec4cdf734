"""One file for each optimizer, which serves both `rs.optim` and `rowsparse.torch.optim`.

Each has its options, its state, its update rule, and what a row does when it has no gradient.
CONTRIBUTING.md shows how to add one.
"""
