"""NN-descent, the approximate search for metrics other than Euclidean and cosine."""
