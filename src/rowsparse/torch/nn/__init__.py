"""The modules `Embedding` and `EmbeddingBag`, their autograd node, and conversion of models."""
