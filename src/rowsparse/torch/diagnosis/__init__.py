"""Finds out why a step is dense, and tells the user, at the line that is the cause."""
