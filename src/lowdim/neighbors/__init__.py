"""Exact and approximate k-nearest-neighbor (kNN) search.

`searcher` is the entry point, and `selection` chooses among the implementations of `index.Index`:
`brute`, `kdtree`, `ivf`, `nndescent` and `sparse`.
"""
