"""Publishes a model while it trains, and serves what was published."""
