"""File input and output: tables, word vectors and saved models."""

from lowdim.io.atomic import atomic_write, check_writable
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.readers import read_table
from lowdim.io.tables.table import CsvOptions, MatrixSelection, Table
from lowdim.io.tables.writers import get_embedding_writer

__all__ = [
    "ColumnSelection",
    "CsvOptions",
    "MatrixSelection",
    "Table",
    "atomic_write",
    "check_writable",
    "get_embedding_writer",
    "read_table",
]
