"""Word embeddings: skip-gram, shifted PMI factorization and GloVe."""
