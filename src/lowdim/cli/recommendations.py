"""Format the diagnostics of `lowdim inspect`, and derive recommendations from them."""

import math

import numpy as np

from lowdim._core.arrays import Array
from lowdim.cli.diagnostics import DatasetDiagnostics
from lowdim.cli.messages import align_columns
from lowdim.io.tables.names import format_name_list

# These thresholds are conventions that select the text; no result depends on them.
_TARGET_VARIANCE_FRACTION = 0.9  # Components that explain this much are considered sufficient.
_MIN_REACH_TO_RESOLUTION_RATIO = 2  # A smaller reach may be only noise.
_MAX_SURFACE_DIMENSION = 2.5  # A smaller estimate rounds to a curve or a surface.
_MAX_IGNORED_DUPLICATE_FRACTION = 0.01


def format_diagnostics(diagnostics: DatasetDiagnostics) -> list[str]:
    """Return one aligned line for each measurement."""
    shape = f"{diagnostics.row_count:,} rows of {diagnostics.column_count:,} columns"
    storage = "sparse" if diagnostics.is_sparse else "dense"
    rows = [
        ["Size", f"{shape}, {storage}, {diagnostics.nonzero_fraction:.1%} nonzero"],
        ["Duplicates", f"{diagnostics.duplicate_count:,} rows repeat an earlier one"],
        ["Constant columns", format_name_list(diagnostics.constant_columns, 6) or "none"],
    ]
    if (ratios := diagnostics.explained_variance_ratio) is not None:
        rows.append(["PCA spectrum", " ".join(f"{ratio:.1%}" for ratio in ratios[:10])])
        rows.append(["PCA components", _format_component_count(ratios)])
    for method, estimate in diagnostics.dimension_estimates.items():
        curve = " ".join(f"{value:.1f}" for value in estimate["curve"])
        interval = f"{estimate['dimension']:.1f} ± {estimate['spread']:.1f}"
        rows.append([f"Dimension, {method}", f"{interval}; from fine to coarse: {curve}"])
    if (reach := diagnostics.reach) is not None:
        text = "infinite: the data is flat"
        if reach["rows"] is not None:
            text = "{reach:.3g} between rows {rows[0]} and {rows[1]}; ".format(**reach)
            text += f"the resolution limit is {reach['resolution']:.3g}"
        rows.append(["Reach", text])
    skip_reasons = diagnostics.skip_reasons
    for reason in dict.fromkeys(skip_reasons.values()):
        names = ", ".join(name for name in skip_reasons if skip_reasons[name] == reason)
        rows.append(["Not measured", f"{names}. {reason}"])
    return align_columns(rows)


def format_recommendations(diagnostics: DatasetDiagnostics) -> list[str]:
    """Return recommendations for the method and its parameters."""
    lines = []
    duplicate_fraction = diagnostics.duplicate_count / diagnostics.row_count
    if duplicate_fraction > _MAX_IGNORED_DUPLICATE_FRACTION:
        lines.append(
            f"{duplicate_fraction:.0%} of the rows are duplicates. Duplicates are embedded "
            "together, so a small dense cluster may be a single distinct row."
        )
    if diagnostics.is_sparse:
        lines.append("The rows are sparse. If they are word or gene counts, try --metric cosine.")
    ratios = diagnostics.explained_variance_ratio
    planar_fraction = 0.0 if ratios is None else ratios[:2].sum()
    if is_planar := planar_fraction >= _TARGET_VARIANCE_FRACTION:
        lines.append(
            f"Two components explain {planar_fraction:.0%} of the variance, so --method pca gives "
            "an embedding that preserves distances."
        )
    if "mle" not in diagnostics.dimension_estimates:
        return [*lines, "The intrinsic dimension could not be estimated. Start with --method pca."]
    lines += _recommend_by_dimension(diagnostics, is_planar)
    if (reach := diagnostics.reach) is not None and reach["rows"] is not None:
        lines.append(
            "Neighborhoods are much smaller than the reach, so the neighbor graph follows the "
            "manifold."
            if reach["reach"] > _MIN_REACH_TO_RESOLUTION_RATIO * reach["resolution"]
            else "The reach is near the resolution limit: the data is too noisy or too sparsely "
            "sampled to show a smooth manifold, or it has narrow bottlenecks. The neighbor graph "
            "may have short-circuit edges, so use a small --n-neighbors with Isomap."
        )
    return lines


def _format_component_count(ratios: Array) -> str:
    is_sufficient = np.cumsum(ratios) >= _TARGET_VARIANCE_FRACTION
    if not is_sufficient.any():
        return f"{len(ratios)} explain {ratios.sum():.0%} of the variance"
    return f"{is_sufficient.argmax() + 1} for {_TARGET_VARIANCE_FRACTION:.0%} of the variance"


def _recommend_by_dimension(diagnostics: DatasetDiagnostics, is_planar: bool) -> list[str]:
    dimension = diagnostics.dimension_estimates["mle"]["dimension"]
    if dimension < _MAX_SURFACE_DIMENSION and is_planar:
        return []
    if dimension < _MAX_SURFACE_DIMENSION:
        return [
            f"The data has about {dimension:.1f} dimensions but is not flat, so a nonlinear "
            "embedding can preserve most of its structure. --method isomap unrolls one connected "
            "manifold; --method umap suits clusters."
        ]
    distinct_count = diagnostics.row_count - diagnostics.duplicate_count
    max_rank = min(distinct_count - 1, diagnostics.column_count)
    lines = [
        f"The data has about {dimension:.0f} dimensions, so a 2-D embedding must distort it. "
        "--method umap or tsne preserves neighbors, but not the sizes of clusters or the distances "
        f"between them. For clustering, use --n-components {min(math.ceil(dimension), max_rank)}."
    ]
    if dimension > math.log2(distinct_count):
        lines.append(
            f"{distinct_count:,} distinct rows are a small sample for that dimension, so it may be "
            "underestimated."
        )
    return lines
