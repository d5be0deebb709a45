"""t-SNE's optimizer, whose repulsion is summed over all pairs."""
