"""Lazy access to the elements of an .h5ad file.

`anndata.read_h5ad(backed="r")` leaves only `X` on disk, and loads every layer and graph.
"""

import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np
from scipy import sparse

from lowdim._core.arrays import Array, Matrix
from lowdim._core.memory import require_memory
from lowdim._core.optional_imports import import_extra
from lowdim.io.tables.errors import wrap_parse_errors

_BLOCK_BYTES = 8 << 20  # Amortizes the cost of an HDF5 read, and fits in a small max_memory.


def find_pca_key(obsm_keys: Container[str]) -> str | None:
    """Return the key under which scanpy finds the PCA: that of its v1 preset, or else of v2."""
    return next((key for key in ("X_pca", "pca") if key in obsm_keys), None)


def require_anndata() -> ModuleType:
    """Import `anndata`, or raise `ImportError` with the installation command."""
    return import_extra("anndata", "singlecell")


def _count_bytes(element: Any) -> int:
    """Return the uncompressed size of an HDF5 dataset or group."""
    return element.nbytes if hasattr(element, "dtype") else sum(map(_count_bytes, element.values()))


def _convert_to_slice(indices: Array) -> Array | slice:
    """Return consecutive `indices` as a slice, which HDF5 reads much faster, and others as is."""
    is_consecutive = (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices


class H5adStore:
    """An open .h5ad file. Elements are named by their HDF5 paths, such as "obsm/X_pca"."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path

    def __contains__(self, name: str) -> bool:
        return name in self._file and self._file[name].attrs.get("encoding-type") != "null"

    def list_keys(self, group_name: str) -> list[str]:
        """Return the keys of a mapping such as "obsm" or "layers"."""
        return list(self._file[group_name]) if group_name in self else []

    def read_element(self, name: str) -> Any:
        """Read an entire element, if it fits in memory."""
        with _wrap_anndata_errors(self._path):
            element = self._file[name]
            required_bytes = 2 * _count_bytes(element)  # The caller converts its format or dtype.
            require_memory(
                required_bytes, f"Reading {name} in {self._path}", "Save fewer rows or columns."
            )
            return require_anndata().io.read_elem(element)

    def read_matrix(self, name: str) -> Matrix:
        """Read an entire matrix, which may be stored as a data frame."""
        matrix = self.read_element(name)
        return cast(Matrix, matrix) if sparse.issparse(matrix) else np.asarray(matrix)

    def read_index(self, frame_name: str) -> list[str]:
        """Read the index of a data frame such as "var", without its columns."""
        with _wrap_anndata_errors(self._path):
            index_name = self._file[frame_name].attrs["_index"]
        return list(map(str, self.read_element(f"{frame_name}/{index_name}")))

    def read_submatrix(self, name: str, rows: Array | None, columns: Array) -> Array:
        """Read sorted `rows` (None for all) and any `columns` of `X` or a layer, as a dense array.

        The matrix is read in blocks along the axis in which it is contiguous.
        """
        with _wrap_anndata_errors(self._path):
            element = self._file[name]
            is_dense = hasattr(element, "dtype")
            matrix = element if is_dense else require_anndata().io.sparse_dataset(element)
            is_csc = not is_dense and matrix.format == "csc"
            rows = np.arange(matrix.shape[0]) if rows is None else rows
            major_indices = columns if is_csc else rows
            step = max(1, _BLOCK_BYTES * matrix.shape[is_csc] // max(1, _count_bytes(element)))
            blocks = []
            for start in range(0, len(major_indices), step):
                indices = _convert_to_slice(major_indices[start : start + step])
                block = matrix[:, indices][rows] if is_csc else matrix[indices][:, columns]
                blocks.append(block if is_dense else block.toarray())
            return np.concatenate(blocks, axis=int(is_csc))


@contextmanager
def _wrap_anndata_errors(path: Path) -> Iterator[None]:
    """Wrap parse errors, and suppress anndata's warnings, which concern its Python API."""
    with wrap_parse_errors(path, "AnnData"), warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def open_h5ad(path: Path) -> Iterator[H5adStore]:
    """Open an .h5ad file without reading any of its elements."""
    anndata, h5py = require_anndata(), import_extra("h5py", "singlecell")
    with ExitStack() as stack:
        with _wrap_anndata_errors(path):
            file = stack.enter_context(h5py.File(path, "r"))
            if isinstance(file["obs"], h5py.Dataset):
                # Files from before anndata 0.7 have no separate elements, so anndata converts them.
                remedy = "Load it with anndata and save it again."
                require_memory(2 * _count_bytes(file), f"Converting {path}", remedy)
                file = stack.enter_context(h5py.File.in_memory())
                anndata.io.write_elem(file, "/", anndata.read_h5ad(path))
        yield H5adStore(file, path)
