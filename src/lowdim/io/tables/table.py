"""The options and the result types of the table readers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from lowdim._core.arrays import Array
from lowdim.io.tables.blocks import FeatureMatrix
from lowdim.io.tables.errors import RowLocator


@dataclass(frozen=True)
class CsvOptions:
    """The dialect of a delimited file. Each field that is None is inferred from the file.

    The field names are command-line flags.
    """

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None


@dataclass(frozen=True)
class MatrixSelection:
    """Which matrix of a file to read, and its orientation.

    The field names are command-line flags.
    """

    array: str | None = None
    sheet: str | None = None
    use_rep: str | None = None
    layer: str | None = None
    transpose: bool | None = None

    @property
    def obsm_key(self) -> str | None:
        """The key of `obsm` that `use_rep` names, or None if it names `X`."""
        return None if self.use_rep == "X" else self.use_rep


@dataclass(frozen=True)
class FitReadOptions:
    """How a model's training file was read. These are the defaults for reading a new file."""

    array: str | None = None
    sheet: str | None = None
    transposed_column_count: int | None = None  # Of a transposed matrix without column names.
    is_transposed: bool = False
    feature_names: Sequence[str] = ()
    dialect: CsvOptions = CsvOptions()

    def infer_transpose(self, shape: tuple[int, ...], source: str) -> bool:
        """Return whether a matrix of `shape` matches the model only after the fit's --transpose."""
        is_match = [size == self.transposed_column_count for size in shape]
        if is_match == [True, True]:
            raise ValueError(
                f"The training file was transposed, and {source} matches the model in both "
                "orientations. Pass --transpose or --no-transpose."
            )
        return is_match == [True, False]


@dataclass(frozen=True)
class Table:
    """The rows of a file, split into features and columns that are only copied to the output."""

    features: FeatureMatrix  # Read-only if dense, so that an estimator need not copy it.
    feature_names: list[str]
    passthrough_columns: pa.Table
    color: Array | None
    notes: list[str]  # Messages for the user that describe how the file was read.
    locate_row: RowLocator
    decimal: str = "."  # The decimal mark of numbers in the text of `passthrough_columns`.
    matrix_selection: MatrixSelection = MatrixSelection()
    keep_mask: Array | None = None  # Over the rows of the file, if any were dropped.
    matrix_column_count: int | None = None  # Before column selection, if the columns are unnamed.
    hidden_names: frozenset[str] = frozenset()  # The hidden columns of a worksheet.
    dialect: CsvOptions = CsvOptions()  # As specified or inferred. A saved model stores it.


@dataclass(frozen=True)
class TextColumns:
    """Named string columns, before numbers are parsed and column roles are inferred."""

    source: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    locate_row: RowLocator
    format_description: str
    notes: list[str] = field(default_factory=list)
    dialect: CsvOptions = CsvOptions()
    field_indices: Sequence[int] = ()  # The index of each column in the records of the file.
