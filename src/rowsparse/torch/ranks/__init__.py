"""Which rank holds which rows of a sharded table, and how the ranks exchange data."""
