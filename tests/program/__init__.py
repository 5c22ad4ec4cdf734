"""Tests of the arithmetic in row programs."""
