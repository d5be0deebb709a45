"""Manifold learning estimators. `pipeline.py` holds the fit that the graph methods share."""
