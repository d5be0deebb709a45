"""Quality scores for an embedding from any library.

Every function takes the input `X`, dense or sparse, and its embedding `Y`. `metric` and
`metric_kwds` apply to `X`, and `output_metric` and `output_metric_kwds` apply to `Y`.
`output_metric` is any `metric`, or "haversine" or "hyperboloid" in the coordinates that
`lowdim.UMAP` returns. `random_state` determines the sample, independently of `n_jobs`.
"""

from lowdim.quality.distances import distance_correlation, distortion, triplet_accuracy
from lowdim.quality.neighborhoods import continuity, neighbor_recall, row_scores, trustworthiness
from lowdim.quality.report import assess
from lowdim.quality.results import Distortion, Report, Score

__all__ = [
    "Distortion",
    "Report",
    "Score",
    "assess",
    "continuity",
    "distance_correlation",
    "distortion",
    "neighbor_recall",
    "row_scores",
    "triplet_accuracy",
    "trustworthiness",
]
