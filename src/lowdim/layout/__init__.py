"""Optimize an embedding of a graph: its initialization, its objective and two optimizers."""
