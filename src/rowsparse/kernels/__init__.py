"""Row programs that move or sum whole rows: gathers, segment sums, pooling and conversions."""
