"""Neural network estimators, which train with PyTorch and transform without it."""
