"""Distance functions, their row preprocessing, and the registry of metric names."""
