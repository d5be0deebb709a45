"""The public estimators for nearest-neighbor search and partition trees."""
