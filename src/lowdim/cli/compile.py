"""`lowdim compile`: fill the kernel cache ahead of the first fit, as for a container image."""

import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lowdim.cli import options
from lowdim.cli.messages import print_message
from lowdim.cli.methods import METHODS, build_estimators, resolve_method_name

if TYPE_CHECKING:
    from lowdim._core.arrays import Matrix

# The rows, columns and intrinsic dimension of a small table for each search path: exact, the
# kd-tree, and the IVF index with and without a projection.
_TABLE_SHAPES = ((300, 20, 20), (9000, 3, 2), (9000, 160, 5), (9000, 48, 48))
_SPARSE_SHAPE, _SPARSE_DENSITY = (600, 300), 0.05  # Enough values that no row is empty.
_QUERY_COUNT = 20  # Any number of new rows takes the same kernels.


def run_compile(
    *,
    methods: Annotated[
        str, Option(metavar="NAMES", help=f"A comma-separated subset of {', '.join(METHODS)}.")
    ] = "umap,tsne,pca",
    estimator_options: options.EstimatorOptions,
) -> None:
    """Compile the kernels of some methods, so that their first fit starts quickly.

    It fits, transforms and scores synthetic tables. Pass the parameters that later fits will use.
    """
    models = build_estimators(
        [resolve_method_name(name) for name in methods.split(",")], estimator_options
    )
    import lowdim.quality
    from lowdim._core.kernel_cache import require_writable_cache
    from lowdim.cli.scoring import get_input_metric, get_output_metric

    require_writable_cache()
    for method, model in models.items():
        start_time, errors, success_count = time.perf_counter(), list[ValueError](), 0
        metrics = get_input_metric(model) | get_output_metric(model)
        for X in _generate_tables():
            try:
                with warnings.catch_warnings(action="ignore"):  # They describe the synthetic data.
                    embedding = model.fit_transform(X[_QUERY_COUNT:])
                    lowdim.quality.assess(X[_QUERY_COUNT:], embedding, **metrics)
                    success_count += 1
                    model.transform(X[:_QUERY_COUNT])
            except ValueError as error:  # The parameters may suit only some of the tables.
                errors.append(error)
        if not success_count:
            raise errors[0]
        print_message(f"Compiled {method} in {time.perf_counter() - start_time:.1f} s.")


def _generate_tables() -> Iterator[Matrix]:
    """Yield a nonnegative table of each shape, in both floating-point types."""
    import numpy as np
    from scipy import sparse

    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        for row_count, column_count, dimension in _TABLE_SHAPES:
            basis = np.linalg.qr(rng.normal(size=(column_count, dimension))).Q
            X = rng.random((row_count, dimension)) @ basis.T
            yield (X - X.min()).astype(dtype)
        yield sparse.csr_matrix(
            sparse.random_array(_SPARSE_SHAPE, density=_SPARSE_DENSITY, dtype=dtype, rng=rng)
        )
