"""Tests that no program can observe a table's pending steps."""
