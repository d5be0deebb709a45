"""A Parquet file, or a directory of them, as one table with a unified schema."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from lowdim._core.arrays import compute_prefix_sum
from lowdim.io.tables.errors import wrap_parse_errors
from lowdim.io.tables.names import deduplicate_names, format_name_list

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
SKIPPED_FILES_NOTE = "Skipped, as not Parquet"

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats retain the files of deleted and replaced rows, which only their log identifies.
_TABLE_FORMATS_BY_LOG = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
}
# Without a buffer size, Arrow loads the entire chunk of each column in a row group.
_READ_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True)
class ParquetPart:
    """One file of a dataset."""

    path: Path
    row_group_offsets: tuple[int, ...]  # The first row of each row group, then the row count.
    partition_values: dict[str, str | None]  # From directory names such as year=2024.

    @property
    def row_count(self) -> int:
        return self.row_group_offsets[-1]

    def iter_batches(self, schema: pa.Schema, rows: range, batch_size: int) -> Iterator[pa.Table]:
        """Yield `rows` of the columns in `schema`. A column that the file lacks is null."""
        offsets = self.row_group_offsets
        first_group = int(np.searchsorted(offsets, rows.start, "right")) - 1
        row_groups = range(first_group, int(np.searchsorted(offsets, rows.stop)))
        row_offset = offsets[first_group]
        with wrap_parse_errors(self.path, "Parquet"):
            metadata, stored_names = _get_metadata(self.path)
            if metadata.num_rows != self.row_count:
                raise ValueError("it changed while it was being read")
            names = list(
                dict.fromkeys(stored_names[name] for name in schema.names if name in stored_names)
            )
            with pyarrow.parquet.ParquetFile(
                self.path, metadata=metadata, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
            ) as file:
                for batch in file.iter_batches(batch_size, row_groups, names, use_threads=False):
                    start = max(rows.start - row_offset, 0)
                    stop = min(rows.stop - row_offset, len(batch))
                    if start < stop:
                        yield self._cast_batch(batch[start:stop], schema)
                    row_offset += len(batch)
                    if row_offset >= rows.stop:
                        return

    def _cast_batch(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
        columns = dict(zip(deduplicate_names(batch.schema.names), batch.columns, strict=True))

        def cast_column(field: pa.Field) -> pa.Array:
            column = columns.get(field.name)
            if column is None and (value := self.partition_values.get(field.name)) is not None:
                column = pa.repeat(value, len(batch))
            if column is None or column.null_count == len(column):
                return pa.nulls(len(batch), field.type)
            return column if column.type == field.type else _cast_losslessly(column, field)

        return pa.table(list(map(cast_column, schema)), schema=schema)


class ParquetDataset:
    """Parquet files in the natural order of their paths, with their columns matched by name.

    The names in `schema` are deduplicated, and `names` are as stored. `index_names` are the columns
    of a pandas index, and `partition_names` those of Hive partitions.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, list[ParquetPart]()
        part_paths, skipped_names = find_parts(path) if path.is_dir() else ([path], [])
        self.notes = (
            [f"{SKIPPED_FILES_NOTE}: {format_name_list(skipped_names)}."] if skipped_names else []
        )
        self.index_names: set[str] = set()
        self.schema, all_stored_names, previous_schema = pa.schema([]), dict[str, str](), None
        for part_path in part_paths:
            with wrap_parse_errors(part_path, "Parquet"):
                metadata, stored_names = _get_metadata(part_path)
                schema = metadata.schema.to_arrow_schema()
                index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
            if not metadata.num_rows:
                continue
            row_counts = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            offsets = tuple(compute_prefix_sum(np.array(row_counts)).tolist())
            self.files.append(ParquetPart(part_path, offsets, _parse_partitions(part_path, path)))
            if previous_schema is None or not schema.equals(previous_schema):
                types = map(_normalize_type, schema.types)
                fields = [pa.field(*pair) for pair in zip(stored_names, types, strict=True)]
                self.schema, previous_schema = _merge_fields(self.schema, fields, part_path), schema
                self.index_names |= {name for name in index_columns if isinstance(name, str)}
                all_stored_names |= stored_names
        if not self.files:
            raise ValueError(f"{path} has no rows.")
        self.partition_names = list(
            dict.fromkeys(name for file in self.files for name in file.partition_values)
        )
        # Polars also stores a partition column in the files, and most other writers do not.
        partition_fields = [
            (name, pa.string()) for name in self.partition_names if name not in all_stored_names
        ]
        self.schema = pa.schema([*self.schema, *partition_fields])
        self.names = [all_stored_names.get(name, name) for name in self.schema.names]
        self._file_offsets = compute_prefix_sum(np.array([file.row_count for file in self.files]))

    def __len__(self) -> int:
        return int(self._file_offsets[-1])

    def locate_row(self, row: int) -> str:
        """Return the file that contains `row`, and its row number in that file."""
        index = int(np.searchsorted(self._file_offsets, row, "right")) - 1
        return f"{self.files[index].path}: row {row - self._file_offsets[index] + 1}"

    def iter_batches(self, column_indices: Sequence[int], batch_size: int) -> Iterator[pa.Table]:
        """Yield all the rows of the columns at `column_indices`."""
        schema = pa.schema([self.schema[j] for j in column_indices])
        for file in self.files:
            yield from file.iter_batches(schema, range(file.row_count), batch_size)


def is_part(path: Path) -> bool:
    """Return whether `path` would be read as part of a dataset. Hive and Athena write no suffix."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return True
    if path.suffix.lower() in (".bak", ".tmp", ".old") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def find_parts(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the parts in natural order (part-9, part-10), and the names of other visible files."""
    from natsort import natsorted, ns  # Its import builds Unicode tables, so defer it.

    paths = natsorted(_list_visible_files(directory), lambda path: path.parts, alg=ns.IGNORECASE)
    part_paths, skipped_names = [], []
    for path in paths:
        if is_part(path) and path.stat().st_size > 0:
            part_paths.append(path)
        else:
            skipped_names.append(str(path.relative_to(directory)))
    if not part_paths:
        raise ValueError(f"The directory {directory} contains no Parquet files.")
    return part_paths, skipped_names


def _list_visible_files(directory: Path) -> list[Path]:
    """List the files recursively. Symbolic links are followed, and each directory is read once."""

    def raise_error(error: OSError) -> None:
        raise error

    def is_visible(name: str) -> bool:
        return not name.startswith(".") and (not name.startswith("_") or "=" in name)

    paths, visited_directories = [], set()
    for root, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        for log_pattern, format_name in _TABLE_FORMATS_BY_LOG.items():
            if any(Path(root).glob(log_pattern)):
                raise ValueError(
                    f"{root} is a table in the {format_name} format, whose files may contain "
                    "deleted rows. Export it as plain Parquet."
                )
        if os.path.realpath(root) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(os.path.realpath(root))
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        paths += [Path(root, name) for name in sorted(filter(is_visible, names))]
    return paths


def _parse_partitions(part_path: Path, dataset_path: Path) -> dict[str, str | None]:
    """Parse the percent-encoded Hive partitions, such as year=2024, in the path of a part."""
    names = [name for name in part_path.relative_to(dataset_path).parts[:-1] if "=" in name]
    with wrap_parse_errors(part_path.parent, "a Hive partition"):
        pairs = [[unquote(text, errors="strict") for text in name.split("=", 1)] for name in names]
    return {key: None if value == _HIVE_NULL else value for key, value in pairs}


def _get_metadata(path: Path) -> tuple[pyarrow.parquet.FileMetaData, dict[str, str]]:
    """Return a file's metadata, and a mapping from deduplicated to stored column names."""
    status = path.stat()
    return _read_metadata(path.absolute(), status.st_size, status.st_mtime_ns)


@functools.lru_cache(4)  # One file for each reader thread. A wide file's metadata is large.
def _read_metadata(
    path: Path, *cache_key: int
) -> tuple[pyarrow.parquet.FileMetaData, dict[str, str]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        names = file.schema_arrow.names
        return file.metadata, dict(zip(deduplicate_names(names), names, strict=True))


def _merge_fields(schema: pa.Schema, fields: list[pa.Field], path: Path) -> pa.Schema:
    """Add the `fields` of the file `path` to `schema`, and promote the types that differ."""
    merged_fields = {field.name: field for field in schema}
    for field in fields:
        if (previous_field := merged_fields.setdefault(field.name, field)).type != field.type:
            schemas = [
                pa.schema([(field.name, _generalize_type(data_type))])
                for data_type in (previous_field.type, field.type)
            ]
            try:
                [merged_fields[field.name]] = pa.unify_schemas(
                    schemas, promote_options="permissive"
                )
            except pa.ArrowException:
                raise ValueError(
                    f"Column {field.name!r} has type {field.type} in {path}, but "
                    f"{previous_field.type} in the preceding files. Save it with one type."
                ) from None
    return pa.schema(merged_fields.values())


def _generalize_type(data_type: pa.DataType) -> pa.DataType:
    """Replace fixed-size lists and dictionaries by the types that Arrow can promote."""
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(data_type.value_type)
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Replace view types, which Arrow cannot filter, and dictionary indices that can overflow."""
    types = pa.types
    if types.is_dictionary(data_type):  # The merged dictionary can be larger than each part's.
        return pa.dictionary(pa.int32(), _normalize_type(data_type.value_type), data_type.ordered)
    if types.is_string_view(data_type):
        return pa.large_string()
    if types.is_binary_view(data_type):
        return pa.large_binary()
    if types.is_struct(data_type):
        return pa.struct([field.with_type(_normalize_type(field.type)) for field in data_type])
    if types.is_list(data_type) or types.is_large_list(data_type):
        make_list = pa.list_ if types.is_list(data_type) else pa.large_list
        return make_list(data_type.value_field.with_type(_normalize_type(data_type.value_type)))
    return data_type


def _cast_losslessly(array: pa.Array, field: pa.Field) -> pa.Array:
    """Cast a part's column to the merged type, or raise `ValueError` if a value would change."""
    with suppress(pa.ArrowInvalid):
        result = array.cast(field.type)
        # Arrow's safe cast does not check decimals that become floats.
        is_rounded = pa.types.is_decimal(array.type) and pa.types.is_floating(field.type)
        if not is_rounded or result.cast(array.type).equals(array):
            return result
    raise ValueError(
        f"column {field.name!r} has type {array.type}, with values that do not fit the type "
        f"{field.type} that the other files need. Save the column with one type in all files"
    )
