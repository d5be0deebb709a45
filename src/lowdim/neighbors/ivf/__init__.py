"""The inverted-file (IVF) index for dense Euclidean and cosine search.

`index` is the search. `training` assigns rows to inverted lists by k-means, `lists` stores and
scans them with scalar quantization, and `coarse_quantizer` finds a query's nearest lists by a
`centroid_scan`. `tuning` chooses `n_probe` and the other `params`. `store` holds the data and
searches it exactly by a `range_scan`. `reliability`, `refinement` and `subindex` detect and repair
results with low recall.
"""
