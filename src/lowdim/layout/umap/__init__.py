"""UMAP's objective, and the phases in which the sampled optimizer minimizes it."""
