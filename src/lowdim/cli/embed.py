"""`lowdim embed`: fit an embedding of a table, write it and score it."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from lowdim.cli import options
from lowdim.cli.messages import print_message, print_result
from lowdim.cli.methods import METHODS, build_estimators, list_setting_files, resolve_method_name

if TYPE_CHECKING:
    from lowdim import UMAP, ColumnSelector
    from lowdim._core.estimator import Estimator
    from lowdim.io import Table


def run_embed(
    data_path: options.DataPath,
    *,
    method: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(METHODS)}.")] = "umap",
    output_options: options.OutputOptions,
    model_path: Annotated[
        Path | None,
        Option("--save", metavar="MODEL", help="Save the model, for `lowdim transform`."),
    ] = None,
    as_json: options.JsonFlag = False,
    estimator_options: options.EstimatorOptions,
    supervised: Annotated[
        bool, Option("--supervised", help="UMAP: use the --color column as the target.")
    ] = False,
    feature_options: options.FeatureOptions,
    read_options: options.ReadOptions,
    cluster_options: options.ClusterOptions,
    sample: Annotated[
        int | None,
        Option(min=2, metavar="N", help="On a cluster: fit N random rows, and transform the rest."),
    ] = None,
    cell_size: Annotated[
        int | None, Option(metavar="N", help="On a cluster: the maximum rows per search task.")
    ] = None,
) -> None:
    """Embed the rows of DATA, and score the embedding."""
    start_time = time.perf_counter()
    method = resolve_method_name(method)
    has_figure = bool(output_options.plot or output_options.html)
    if not (output_options.output or has_figure or model_path):
        raise ValueError("Specify a file to write, with --output, --plot, --html or --save.")
    if output_options.verbatim and output_options.output is None:
        raise ValueError("--verbatim is for CSV output, and there is no --output.")
    if supervised and (method != "umap" or output_options.color is None):
        raise ValueError("--supervised needs --method umap, and the labels as --color.")
    if not cluster_options.is_enabled and (sample is not None or cell_size is not None):
        raise ValueError("--sample and --cell-size need --scheduler or --workers.")
    if cluster_options.is_enabled and model_path and method == "umap" and sample is None:
        raise ValueError(
            "On a cluster, a UMAP of all the rows stores no training data, so it cannot transform "
            "new rows. For --save, pass --sample."
        )
    from lowdim.cli import cluster, fitting, inputs, page, scoring
    from lowdim.cli.outputs import OutputFiles, check_output_paths, warn_unused_color
    from lowdim.io.models.format import write_model
    from lowdim.io.tables.basis import compute_fingerprint

    setting_files = list_setting_files(estimator_options.settings)
    output_files = OutputFiles(output_options, method, data_path, setting_files)
    protected_paths = [data_path, *setting_files, *output_files.paths]
    output_paths = output_files.paths + check_output_paths([model_path], protected_paths)
    if not (has_figure or supervised):
        warn_unused_color(output_options.color, "--plot or --html")
    model = build_estimators([method], estimator_options, supervised=supervised)[method]
    selection = inputs.build_column_selection(feature_options, output_options.color)
    score_options = scoring.get_input_metric(model) | scoring.get_output_metric(model)
    score_options |= {"random_state": estimator_options.seed, "n_jobs": estimator_options.n_jobs}
    if cluster_options.is_enabled:
        from lowdim.distributed.api import check_fit

        check_fit(model, sample, cell_size)
    with cluster.connect_workers(cluster_options, data_path, output_options) as remote_readers:
        table, X, preprocessing = inputs.load_model_input(
            data_path,
            selection,
            read_options,
            feature_options.scale,
            metric=score_options["metric"],
            store_means=model_path is not None,
            remote_readers=remote_readers,
        )
        page_columns = page.list_default_columns(table, selection)
        omitted_from_page = page.find_omitted_columns(table, page_columns, output_options)
        preprocessing = replace(preprocessing, page_columns=page_columns)
        if model_path is not None and (obsm_key := table.matrix_selection.obsm_key) is not None:
            preprocessing = replace(preprocessing, basis=compute_fingerprint(data_path, obsm_key))
        with inputs.limit_remaining_memory(table, X, read_options):
            y = (
                fitting.encode_target(table.color)
                if supervised and table.color is not None
                else None
            )
            client = None if remote_readers is None else remote_readers.client
            fit_start_time = time.perf_counter()
            embedding = fitting.fit_model(
                model, X, y, client=client, sample=sample, cell_size=cell_size
            )
            fit_seconds = time.perf_counter() - fit_start_time
            _print_selected_columns(table, model)
            table = _append_density_radii(table, model)

            row_scores = save_model = None
            if output_options.html:
                row_scores = scoring.try_compute_row_scores(X, embedding, score_options)
            if model_path is not None:
                save_model = partial(write_model, model, model_path, preprocessing)
            output_files.write(embedding, table, omitted_from_page, row_scores, save_model)
            print_message(f"Wrote {', '.join(map(str, output_paths))}.")
            del model, save_model  # Scoring needs the model's memory.
            scores = scoring.try_compute_scores(X, embedding, score_options)
    seconds = time.perf_counter() - start_time
    result = {
        "method": method,
        **inputs.summarize_input(table),
        "files": output_paths,
        "scores": scores,
        "fit_seconds": fit_seconds,
        "seconds": seconds,
    }
    timing = f"{method} took {fit_seconds:.1f} s, and the entire command {seconds:.1f} s."
    print_result(result, [timing, *str(scores or "").splitlines()], as_json)


def _print_selected_columns(table: Table, model: Estimator) -> None:
    """If `model` is a `ColumnSelector`, print the names of the features that it selected."""
    from lowdim.io.tables.names import format_name_list

    if type(model).__name__ == METHODS["columns"]:
        names = list(cast("ColumnSelector", model).get_feature_names_out(table.feature_names))
        print_message(
            f"The embedding's axes are the columns {format_name_list(names, len(names))}."
        )


def _append_density_radii(table: Table, model: Estimator) -> Table:
    """If `model` has `output_dens`, add each row's local radii to the passthrough columns."""
    if not getattr(model, "output_dens", False):
        return table
    import pyarrow as pa

    umap = cast("UMAP", model)
    columns = [*table.passthrough_columns.columns, umap.rad_orig_, umap.rad_emb_]
    names = [*table.passthrough_columns.column_names, "rad_orig", "rad_emb"]
    return replace(table, passthrough_columns=pa.table(columns, names))
