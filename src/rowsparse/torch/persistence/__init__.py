"""Saves and loads checkpoints, publishes a model while it trains, and serves that."""
