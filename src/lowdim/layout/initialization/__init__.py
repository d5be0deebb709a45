"""Initial embeddings."""
