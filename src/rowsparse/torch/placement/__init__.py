"""Which rank holds which rows of a sharded table, and how rows travel between the ranks."""
