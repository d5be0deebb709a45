"""`lowdim compare`: run several methods on one table, and report their times and scores."""

import math
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lowdim
from lowdim.cli import options
from lowdim.cli.messages import align_columns, print_message, print_result
from lowdim.cli.methods import (
    METHODS,
    build_estimators,
    list_setting_files,
    map_parameter_names,
    resolve_method_name,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from lowdim._core.arrays import Array, Matrix
    from lowdim.cli.methods import EmbeddingEstimator

_DEFAULT_METHODS = "pca,umap,tsne,isomap,spectral"
# The warm-up fit should be fast, but needs more rows than the default neighborhoods have.
_WARMUP_ROW_COUNT = 200
_PANEL_INCHES, _MAX_PANELS_PER_ROW = 4.5, 3  # A row of panels fits the width of a screen.
_HEADER = ["method", "seconds", "recall", "trust", "continuity", "triplets", "correlation"]


def run_compare(
    data_path: options.DataPath,
    *,
    methods: Annotated[
        str, Option(metavar="NAMES", help=f"A comma-separated subset of {', '.join(METHODS)}.")
    ] = _DEFAULT_METHODS,
    plot: options.PlotPath = None,
    color: options.ColorColumn = None,
    as_json: options.JsonFlag = False,
    estimator_options: options.EstimatorOptions,
    feature_options: options.FeatureOptions,
    read_options: options.ReadOptions,
) -> None:
    """Compare the times and scores of several methods on DATA.

    A parameter applies to each method that has it. All methods are scored on the same sample.
    """
    method_names = list(dict.fromkeys(map(resolve_method_name, methods.split(","))))
    from lowdim._core.rng import draw_seed
    from lowdim.cli import inputs, scoring
    from lowdim.cli.outputs import check_output_paths, warn_unused_color
    from lowdim.io import atomic_write
    from lowdim.io.tables.blocks import RemoteRows

    if plot is not None:
        from lowdim.plot.export import get_image_writer

        write_image = get_image_writer(plot)
    check_output_paths([plot], [data_path, *list_setting_files(estimator_options.settings)])
    if plot is None:
        warn_unused_color(color, "--plot")
    models = build_estimators(method_names, estimator_options)
    seed = draw_seed(None) if estimator_options.seed is None else estimator_options.seed
    score_options = _find_requested_metric(models.values())
    score_options |= {"n_jobs": estimator_options.n_jobs, "random_state": seed}
    metric = score_options.get("metric")
    selection = inputs.build_column_selection(feature_options, color)
    table, X, _ = inputs.load_model_input(
        data_path, selection, read_options, feature_options.scale, metric=metric
    )
    assert not isinstance(X, RemoteRows)

    results: list[dict[str, Any]] = []
    embeddings_by_title = {}
    for name, model in models.items():
        print_message(f"Running {name}.")
        try:
            if metric == "precomputed" and "metric" not in map_parameter_names(model):
                raise ValueError("It needs features, not --metric precomputed.")
            with inputs.limit_remaining_memory(table, X, read_options):
                seconds, embedding = _time_fit(model, X)
                output_metric = scoring.get_output_metric(model)
                scores = scoring.try_compute_scores(X, embedding, score_options | output_metric)
        except (ValueError, MemoryError) as error:
            print_message(f"Warning: {name} failed. {error}")
            results.append({"method": name, "error": str(error)})
            continue
        results.append({"method": name, "seconds": seconds, "scores": scores})
        embeddings_by_title[_format_title(results[-1])] = embedding
    if not embeddings_by_title:
        raise ValueError(f"Every method failed. {results[0]['error']}")
    if plot is not None:
        with atomic_write(plot) as file:
            write_image(file, partial(_draw_panels, embeddings_by_title, table.color, color))
        print_message(f"Wrote {plot}.")
    lines = align_columns([_HEADER, *map(_format_row, results)])
    print_result(inputs.summarize_input(table) | {"methods": results}, lines, as_json)


def _find_requested_metric(models: Iterable[EmbeddingEstimator]) -> dict[str, Any]:
    """Return the first non-default input metric of `models`, with which all are scored."""
    from lowdim.cli.scoring import get_input_metric

    for model in models:
        if get_input_metric(model) != get_input_metric(type(model)()):
            return get_input_metric(model)
    return {}


def _time_fit(model: EmbeddingEstimator, X: Matrix) -> tuple[float, Array]:
    """Return the seconds and the embedding. A warm-up fit excludes most imports and compilation."""
    from sklearn.base import clone

    from lowdim.cli.fitting import fit_model

    with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError, RuntimeError):
        clone(model).fit(X[:_WARMUP_ROW_COUNT])
    start_time = time.perf_counter()
    embedding = fit_model(model, X)
    return time.perf_counter() - start_time, embedding


def _format_row(result: dict[str, Any]) -> list[str]:
    if "error" in result:
        return [result["method"], "failed"]
    scores = vars(result["scores"]).values() if result["scores"] else []
    return [
        result["method"],
        f"{result['seconds']:.2f}",
        *(f"{score.value:.3f}" for score in scores),
    ]


def _format_title(result: dict[str, Any]) -> str:
    title = f"{result['method']}, {result['seconds']:.2f} s"
    if scores := result["scores"]:
        recall, correlation = scores.recall.value, scores.distance_correlation.value
        title += f"\nrecall {recall:.2f}, distance correlation {correlation:.2f}"
    return title


def _draw_panels(
    embeddings_by_title: dict[str, Array], color: Array | None, label: str | None, ax: Axes
) -> None:
    """Replace `ax` by a grid with a panel for each embedding, and one shared legend."""
    figure, panel_count = ax.get_figure(root=True), len(embeddings_by_title)
    assert figure is not None
    column_count = 2 if panel_count == 4 else min(panel_count, _MAX_PANELS_PER_ROW)
    row_count = math.ceil(panel_count / column_count)
    ax.remove()
    figure.set_size_inches(_PANEL_INCHES * column_count, _PANEL_INCHES * row_count)
    grid = figure.add_gridspec(
        row_count, column_count, left=0, right=1, bottom=0, top=1, wspace=0.08
    )
    for index, (title, embedding) in enumerate(embeddings_by_title.items()):
        panel = figure.add_subplot(grid[index])
        panel = lowdim.plot.embedding(embedding, color, label=label, ax=panel)
        panel.set_title(title)
        if index != column_count - 1 and (legend := panel.get_legend()) is not None:
            legend.remove()
