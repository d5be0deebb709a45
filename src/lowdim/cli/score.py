"""`lowdim score`: measure the quality of an embedding from any source."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowdim.cli import options
from lowdim.cli.messages import print_message, print_result
from lowdim.cli.methods import METHODS


def run_score(
    data_path: options.DataPath,
    embedding_path: Annotated[
        Path, Argument(metavar="EMBEDDING", help="The embedding, in the row order of DATA.")
    ],
    *,
    coordinates: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The embedding's columns or obsm key. By default inferred."),
    ] = None,
    n_neighbors: Annotated[
        int, Option(min=1, metavar="N", help="The size of the neighborhoods that are scored.")
    ] = 15,
    metric: options.MetricName = None,
    output_metric: Annotated[
        str, Option(metavar="NAME", help="The distance between the points of the embedding.")
    ] = "euclidean",
    seed: options.Seed = None,
    n_jobs: options.ThreadCount = None,
    as_json: options.JsonFlag = False,
    feature_options: options.FeatureOptions,
    read_options: options.ReadOptions,
) -> None:
    """Score EMBEDDING as an embedding of DATA.

    Pass the --metric, --output-metric, --scale, --missing and --columns of its fit.
    """
    from lowdim.cli import inputs, scoring
    from lowdim.io.tables.embeddings import (
        FeatureOnlySelection,
        match_embedding_rows,
        read_embedding,
    )
    from lowdim.io.tables.names import format_name_list
    from lowdim.quality.neighborhoods import clamp_neighbor_count

    embedding_table = read_embedding(embedding_path, coordinates or (), list(METHODS))
    coordinate_names = embedding_table.feature_names
    selection = FeatureOnlySelection(
        **vars(inputs.build_column_selection(feature_options)),
        coordinate_names=coordinate_names,
        passthrough_names=embedding_table.passthrough_columns.column_names,
    )
    table, X, _ = inputs.load_model_input(
        data_path, selection, read_options, feature_options.scale, metric=metric
    )
    embedding = match_embedding_rows(embedding_table, table)
    print_message(f"The coordinates in {embedding_path} are {format_name_list(coordinate_names)}.")
    score_options = {
        "n_neighbors": n_neighbors,
        "metric": metric or "euclidean",
        "output_metric": output_metric,
        "random_state": seed,
        "n_jobs": n_jobs,
    }
    with inputs.limit_remaining_memory(table, X, read_options):
        scores = scoring.assess_embedding(X, embedding, score_options)
    if (neighbor_count := clamp_neighbor_count(n_neighbors, len(embedding))) < n_neighbors:
        print_message(
            f"Warning: there are too few rows for --n-neighbors {n_neighbors}, so the scores use "
            f"{neighbor_count}."
        )
    result = inputs.summarize_input(table) | {"coordinates": coordinate_names, "scores": scores}
    print_result(result, str(scores).splitlines(), as_json)
