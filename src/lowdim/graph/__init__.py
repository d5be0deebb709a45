"""Edge weights, shortest paths and Laplacian eigenvectors of kNN graphs."""
