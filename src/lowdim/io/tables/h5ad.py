"""Read and write AnnData's .h5ad files."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from scipy import sparse

from lowdim._core.arrays import Array
from lowdim._core.optional_imports import import_extra
from lowdim.io.tables.arrays import build_table_from_matrix
from lowdim.io.tables.arrow_conversion import convert_to_text, is_numeric
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.errors import make_unknown_name_error
from lowdim.io.tables.h5ad_store import H5adStore, find_pca_key, open_h5ad, require_anndata
from lowdim.io.tables.names import deduplicate_names, make_item_names
from lowdim.io.tables.table import MatrixSelection, Table


def is_h5ad(path: Path) -> bool:
    """Return whether `path` has the suffix of an AnnData file."""
    return path.suffix.lower() == ".h5ad"


def read_h5ad(path: Path, selection: ColumnSelection, matrix_selection: MatrixSelection) -> Table:
    """Read only `obs` and the selected matrix: by default the PCA, or else `X`."""
    layer = matrix_selection.layer
    if layer is not None and matrix_selection.obsm_key is not None:
        raise ValueError("--use-rep and --layer both select the matrix. Pass only one.")
    with open_h5ad(path) as store:
        layer_keys, obsm_keys = store.list_keys("layers"), store.list_keys("obsm")
        if layer is not None and layer not in layer_keys:
            raise make_unknown_name_error("--layer", layer, layer_keys)
        use_rep = matrix_selection.use_rep or (None if layer else find_pca_key(obsm_keys)) or "X"
        if use_rep != "X" and use_rep not in obsm_keys:
            raise make_unknown_name_error("--use-rep", use_rep, ["X", *obsm_keys])
        matrix_selection = MatrixSelection(use_rep=use_rep, layer=layer)
        if (matrix_name := _get_matrix_name(matrix_selection)) not in store:
            raise ValueError(f"{path} has no X, so select a matrix with --use-rep or --layer.")
        matrix = store.read_matrix(matrix_name)
        genes, row_metadata = store.read_index("var"), _read_obs(store)
        names = genes if use_rep == "X" else make_item_names(use_rep, matrix.shape[-1])
        if (color := selection.color) is not None and color not in {*row_metadata, *names}:
            row_metadata[color] = pa.array(_read_gene(store, color, [*row_metadata, *genes]))
    source = f"{f'layer {layer}' if layer else use_rep} in {path}"
    table = build_table_from_matrix(matrix, source, row_metadata, selection, names)
    return replace(table, matrix_selection=matrix_selection)


def write_h5ad(
    file: BinaryIO, embedding: Array, table: Table, *, prefix: str, source: Path
) -> None:
    """Write `embedding` to `obsm` of a copy of an .h5ad `source`, or else of a new AnnData."""
    anndata, h5py = require_anndata(), import_extra("h5py", "singlecell")
    key = f"X_{prefix}"
    if not is_h5ad(source):
        with h5py.File(file, "w") as store:
            anndata.io.write_elem(store, "/", _build_anndata(table, {key: embedding}))
        return
    if table.keep_mask is not None:
        padded = np.full((len(table.keep_mask), embedding.shape[1]), np.nan, embedding.dtype)
        padded[table.keep_mask] = embedding
        embedding = padded
    with source.open("rb") as source_file:
        shutil.copyfileobj(source_file, file)
    with h5py.File(file, "r+") as store:
        if not isinstance(obsm := store.get("obsm"), h5py.Group | None):
            raise ValueError(f"{source} predates anndata 0.7. Load it and save it again.")
        if obsm is None:
            anndata.io.write_elem(store, "obsm", {})
        if key == table.matrix_selection.use_rep:
            input_key, key = key, f"X_new_{prefix}"
            message = f"The embedding is in obsm[{key!r}], since its input is obsm[{input_key!r}]."
            warnings.warn(message, stacklevel=2)
        if key in store["obsm"]:
            warnings.warn(f"The embedding replaces obsm[{key!r}] in the output.", stacklevel=2)
        anndata.io.write_elem(store["obsm"], key, embedding)


def _get_matrix_name(matrix_selection: MatrixSelection) -> str:
    """Return the HDF5 path of the selected matrix."""
    if matrix_selection.layer is not None:
        return f"layers/{matrix_selection.layer}"
    return "X" if matrix_selection.obsm_key is None else f"obsm/{matrix_selection.obsm_key}"


def _read_obs(store: H5adStore) -> dict[str, pa.Array]:
    """Return the index and then the columns of `obs`, under unique names."""
    obs = store.read_element("obs")
    *names, index_name = deduplicate_names(
        [*map(str, obs.columns), str(obs.index.name or "obs_names")]
    )
    columns = {name: pa.array(obs[key]) for name, key in zip(names, obs.columns, strict=True)}
    return {index_name: pa.array(list(map(str, obs.index)))} | columns


def _read_gene(store: H5adStore, name: str, known_names: list[str]) -> Array:
    """Read the gene `name` from `X`, or else from `raw`, which often has the filtered-out genes."""
    for prefix in ("", "raw/"):
        if f"{prefix}X" in store and name in (genes := store.read_index(f"{prefix}var")):
            return store.read_submatrix(f"{prefix}X", None, np.array([genes.index(name)]))[:, 0]
    raise make_unknown_name_error("--color", name, known_names)


def _build_anndata(table: Table, obsm: dict[str, Array]) -> object:
    """Return an AnnData with the features in `X` and the passthrough columns in `obs`."""
    pandas = import_extra("pandas", "singlecell")

    def convert_column(column: pa.ChunkedArray) -> object:
        if is_numeric(column.type) and not pa.types.is_decimal(column.type):
            return np.asarray(column)
        text = convert_to_text(column).combine_chunks().dictionary_encode()
        categories = pandas.Index(text.dictionary.to_pylist(), dtype=object)
        return pandas.Categorical.from_codes(np.asarray(text.indices.fill_null(-1)), categories)

    def build_frame(columns: dict[str, object], index: list[str]) -> object:
        return pandas.DataFrame(columns, pandas.Index(index, dtype=object))

    # A slash separates groups in HDF5, and AnnData reserves the name _index.
    passthrough_columns = table.passthrough_columns
    _, *names = deduplicate_names(
        ["_index", *(name.replace("/", "_") for name in passthrough_columns.column_names)]
    )
    columns = dict(zip(names, map(convert_column, passthrough_columns.columns), strict=True))
    obs = build_frame(columns, list(map(str, range(table.features.shape[0]))))
    X = table.features if sparse.issparse(table.features) else np.asarray(table.features)
    var = build_frame({}, deduplicate_names(table.feature_names))
    return require_anndata().AnnData(X, obs, var, obsm=obsm)
