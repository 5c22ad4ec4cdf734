"""Finds out why a table's step is dense, and warns at the user's line that causes it."""
