"""`Embedding` and `EmbeddingBag`, their lookup, and `convert`."""
