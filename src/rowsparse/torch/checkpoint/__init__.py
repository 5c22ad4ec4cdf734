"""Checkpoints of a model and its optimizer that load under any number of ranks."""
