"""The operators, with one module for each family.

An operator's storage rule, kernel and gradient are defined together, next to its public function.
"""
