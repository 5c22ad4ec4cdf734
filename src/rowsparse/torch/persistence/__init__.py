"""Writes models to folders and reads them back: checkpoints, and published versions to serve."""
