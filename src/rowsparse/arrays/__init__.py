"""The array types. Their invariant, sorted and distinct indices, is checked where data enters."""
