"""`lowdim transform`: embed new rows with a saved model."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from typer import Argument, Option

from lowdim.cli import options
from lowdim.cli.messages import print_message, print_result, print_table
from lowdim.cli.methods import METHODS, make_unknown_parameter_error

if TYPE_CHECKING:
    from lowdim.cli.methods import EmbeddingEstimator
    from lowdim.io import ColumnSelection, Table
    from lowdim.io.tables.blocks import FeatureMatrix
    from lowdim.io.tables.preprocessing import PreprocessingState
    from lowdim.io.tables.readers import RemoteReaders


def run_transform(
    model_path: Annotated[
        Path, Argument(metavar="MODEL", help="A model from `lowdim embed --save` or lowdim.save.")
    ],
    data_path: options.DataPath,
    *,
    output_options: options.OutputOptions,
    as_json: options.JsonFlag = False,
    n_jobs: options.ThreadCount = None,
    device: options.DeviceName = None,
    same_basis: Annotated[
        bool,
        Option("--same-basis", help=".h5ad: assert that the obsm matrix is in the fit's basis."),
    ] = False,
    columns: options.SelectedColumns = None,
    include: options.IncludedColumns = None,
    exclude: options.ExcludedColumns = None,
    read_options: options.ReadOptions,
    cluster_options: options.ClusterOptions,
) -> None:
    """Embed the rows of DATA with the saved MODEL.

    Columns are matched by name, and preprocessed as in the fit. Without --output, the embedding is
    printed as CSV. --columns, --include and --exclude are for a model without column names.
    """
    start_time = time.perf_counter()
    from lowdim._core.validation import check_n_jobs
    from lowdim.cli import cluster, fitting, inputs, page
    from lowdim.cli.outputs import OutputFiles
    from lowdim.io import get_embedding_writer

    if output_options.color is not None and not (output_options.plot or output_options.html):
        raise ValueError("--color needs --plot or --html.")
    if output_options.verbatim and as_json and output_options.output is None:
        raise ValueError("--verbatim is for CSV output, and there is no --output.")
    model, method, fit_state = _load_model(model_path)
    if fit_state is not None and (columns or include or exclude):
        raise ValueError(
            f"{model_path} stores the names of its columns, so --columns, --include and --exclude "
            "do not apply."
        )
    selection = inputs.build_column_selection(
        options.FeatureOptions(columns, include, exclude), output_options.color
    )
    output_files = OutputFiles(output_options, method, data_path, [model_path])
    if "n_jobs" in model.get_params():
        model.set_params(n_jobs=check_n_jobs(n_jobs))
    if device is not None:
        if "device" not in model.get_params():
            raise make_unknown_parameter_error("device", [method], model.get_params())
        model.set_params(device=device)
    with cluster.connect_workers(cluster_options, data_path, output_options) as remote_readers:
        table, X = _load_new_rows(data_path, fit_state, selection, read_options, remote_readers)
        _check_basis(data_path, table, X, model, fit_state, same_basis)
        page_columns = set(page.list_default_columns(table, selection))
        if fit_state is not None:  # Without `page_columns`, it is unknown what the fit excluded.
            fit_columns = fit_state.page_columns
            page_columns &= set(fit_state.feature_names if fit_columns is None else fit_columns)
        omitted_from_page = page.find_omitted_columns(table, page_columns, output_options)
        with inputs.limit_remaining_memory(table, X, read_options):
            client = None if remote_readers is None else remote_readers.client
            embedding = fitting.transform_rows(model, X, n_jobs, client)
    output_files.write(embedding, table, omitted_from_page)
    result = {"method": method, **inputs.summarize_input(table), "files": output_files.paths}
    if output_options.output is None and as_json:
        result["points"] = embedding
    elif output_options.output is None:
        write_csv = get_embedding_writer(
            Path("-.csv"), prefix=method, source=data_path, verbatim=output_options.verbatim
        )
        print_table(lambda file: write_csv(file, embedding, table))
    seconds = time.perf_counter() - start_time
    message = f"Transformed {len(embedding):,} rows in {seconds:.1f} s."
    if output_files.paths:
        message += f" Wrote {', '.join(map(str, output_files.paths))}."
    print_message(message)
    print_result(result | {"seconds": seconds}, [], as_json)


def _load_model(path: Path) -> tuple[EmbeddingEstimator, str, PreprocessingState | None]:
    """Return a saved model, its method name, and its preprocessing state if it has column names."""
    from lowdim.io.models.format import read_model
    from lowdim.io.tables.preprocessing import PreprocessingState

    try:
        model, fit_state = read_model(path, {})
    except TypeError as error:
        raise ValueError(f"Cannot use {path} from the command line. {error}") from error
    methods_by_class = {class_name: method for method, class_name in METHODS.items()}
    class_name = type(model).__name__
    if class_name not in methods_by_class or getattr(model, "transform_mode", None) == "graph":
        raise ValueError(f"The {class_name} in {path} does not produce an embedding.")
    if fit_state is None and hasattr(model, "feature_names_in_"):
        fit_state = PreprocessingState(list(model.feature_names_in_), sys.maxsize)
    return cast("EmbeddingEstimator", model), methods_by_class[class_name], fit_state


def _load_new_rows(
    path: Path,
    fit_state: PreprocessingState | None,
    selection: ColumnSelection,
    read_options: options.ReadOptions,
    remote_readers: RemoteReaders | None,
) -> tuple[Table, FeatureMatrix]:
    """Return the table in `path`, and its features preprocessed as in the fit."""
    from lowdim.cli import inputs
    from lowdim.io.tables.column_selection import FittedColumnSelection
    from lowdim.io.tables.h5ad import is_h5ad
    from lowdim.io.tables.preprocessing import (
        PreprocessingState,
        apply_preprocessing,
        build_model_input,
    )

    if fit_state is None:  # The model stores only its number of features.
        table = inputs.read_input(path, selection, read_options, remote_readers)
        fit_state = PreprocessingState(table.feature_names, sys.maxsize)
        print_message("The model has no column names, so the columns are used in the file's order.")
    else:
        fit_policy = cast(Literal["drop", "mean"] | None, fit_state.missing_policy)
        read_options = replace(read_options, missing=read_options.missing or fit_policy)
        if is_h5ad(path) and read_options.use_rep is None and read_options.layer is None:
            use_rep = fit_state.use_rep or "X"
            read_options = replace(read_options, use_rep=use_rep, layer=fit_state.layer)
        selection = FittedColumnSelection(fit_state.feature_names, color=selection.color)
        fit_options = fit_state.get_read_options()
        table = inputs.read_input(path, selection, read_options, remote_readers, fit_options)
    table = apply_preprocessing(table, fit_state, read_options.missing)
    inputs.print_input_summary(table)
    return table, build_model_input(table, fit_state)


def _check_basis(
    path: Path,
    table: Table,
    X: FeatureMatrix,
    model: EmbeddingEstimator,
    fit_state: PreprocessingState | None,
    is_asserted: bool,
) -> None:
    """Reject an `obsm` matrix that is not in the basis of the fit, unless that `is_asserted`."""
    import numpy as np

    from lowdim.io.tables.basis import (
        has_fitted_means,
        has_same_basis,
        is_fitted_pca,
        is_training_data,
    )

    if (key := table.matrix_selection.obsm_key) is None and is_asserted:
        raise ValueError("--same-basis is for a matrix in obsm of an .h5ad file.")
    if key is None or is_asserted:
        return
    if fit_state is not None and fit_state.basis is not None:
        if has_same_basis(path, key, fit_state.basis):
            return
        cause = "could not be verified to be in the model's basis"
    elif is_fitted_pca(table.features):
        if has_fitted_means(table, fit_state) or is_training_data(np.asarray(X), model):
            return
        cause = "is a PCA fitted to the cells of that file, so it is not in the model's basis"
    else:
        print_message(
            f"Warning: the model does not record the basis of {key}, which must be the fit's."
        )
        return
    raise ValueError(
        f"{key} in {path} {cause}. Project the cells with the reference's loadings, or fit with "
        "--use-rep X. If it is in the same basis, pass --same-basis."
    )
