"""Tests that the files and public names of each release still work."""
