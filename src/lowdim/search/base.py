"""The stored state and the scikit-learn tags of estimators that keep a `Searcher`."""

from collections.abc import Callable

from sklearn.utils import Tags

from lowdim._core.estimator import MetricLike
from lowdim._core.schema import (
    ArrayField,
    InstanceField,
    IntegerField,
    NumberField,
    RecordField,
    Schema,
)
from lowdim.neighbors.searcher import Searcher


def make_searcher_field(column_dimension: str) -> RecordField:
    """Return the field of a searcher whose rows have the length `column_dimension`."""
    return RecordField(
        lambda **state: Searcher.from_state(state),
        Schema(
            {
                "training_rows": ArrayField(
                    f"n_samples {column_dimension}", allow_sparse=True, attribute="values"
                ),
                "metric": InstanceField((str, Callable)),
                "metric_kwds": InstanceField(dict, allow_none=True),
                "n_neighbors": IntegerField(1, attribute="k"),
                "recall": NumberField(0, 1, exclude_minimum=True),
                "is_strict": InstanceField(bool),
                "seed": IntegerField(),
                "require_finite": InstanceField(bool),
            }
        ),
        get_attributes=lambda searcher: searcher.get_state(),
        attribute="_searcher",
    )


SEARCHER_FIELD = make_searcher_field("n_features")
"""The inputs of a searcher. Its index is not stored: the first query rebuilds it from the seed."""


def set_search_tags(tags: Tags, metric: MetricLike) -> Tags:
    """Declare in `tags` the input that a search by `metric` accepts, and return them."""
    tags.input_tags.sparse = True
    tags.input_tags.allow_nan = metric == "nan_euclidean"
    tags.input_tags.pairwise = tags.input_tags.positive_only = metric == "precomputed"
    return tags
