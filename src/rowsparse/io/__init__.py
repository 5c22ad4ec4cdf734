"""Reads and writes files of arrays: safetensors checkpoints and MXNet's `.params` format."""
