"""Tests of the sparse array types."""
