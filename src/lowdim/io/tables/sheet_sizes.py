"""Estimate the memory that a workbook needs, before calamine allocates it.

calamine stores the bounding box of a sheet's cells densely, so one distant cell can cost gigabytes.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

from lowdim._core.memory import require_memory
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT
from lowdim.io.tables.hidden_columns import ODS_NAMESPACE, find_xlsx_sheets

_BYTES_PER_BOX_CELL = 32  # The size of calamine's cell type.
_BYTES_PER_XML_BYTE = 3  # A cell of about 40 bytes becomes a sparse entry, an object and text.
_CHUNK_SIZE = 1 << 20  # Amortizes each read and search, and fits in a small max_memory.
# A cell with content. One that is only formatted is an empty element.
_XLSX_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]+)(\d+)["'][^<>]*+(?<!/)>""")


def require_sheet_memory(path: Path, sheet_names: Sequence[str | None]) -> None:
    """Raise `MemoryError` unless the first existing of `sheet_names`, or else each sheet, fits."""
    if not is_zipfile(path):  # .xls, whose format limits a sheet to 65,536 x 256 cells.
        return
    with ZipFile(path) as archive:
        member_sizes = {member.filename: member.file_size for member in archive.filelist}
        if "content.xml" in member_sizes:
            # OpenDocument's XML has three times as many bytes per cell, and all sheets are loaded.
            require_memory(member_sizes["content.xml"], f"Reading {path}", BLOCKWISE_READ_HINT)
            with archive.open("content.xml") as file:
                _require_box_memory(str(path), _read_ods_extents(file), member_sizes["content.xml"])
            return
        members = find_xlsx_sheets(archive)
        for name in [name for name in sheet_names if name in members][:1] or members:
            source = f"{path}, sheet {name!r}"
            xml_bytes = member_sizes[members[name]] + member_sizes.get("xl/sharedStrings.xml", 0)
            require_memory(
                _BYTES_PER_XML_BYTE * xml_bytes, f"Reading {source}", BLOCKWISE_READ_HINT
            )
            with archive.open(members[name]) as file:
                _require_box_memory(
                    source, [_read_xlsx_extent(file)], _BYTES_PER_XML_BYTE * xml_bytes
                )


def _require_box_memory(source: str, shapes: list[tuple[int, int]], other_bytes: int) -> None:
    row_count, column_count = max(shapes, key=math.prod, default=(0, 0))
    require_memory(
        _BYTES_PER_BOX_CELL * sum(map(math.prod, shapes)) + other_bytes,
        f"Reading {source}, whose cells span {row_count:,} rows and {column_count:,} columns,",
        "Delete any cells far from the table, or save the table as CSV or Parquet.",
    )


def _read_xlsx_extent(file: IO[bytes]) -> tuple[int, int]:
    """Return the last row and column numbers with content, which `<dimension>` may misstate."""
    row_count, column_labels, tail = 0, set[bytes](), b""
    while chunk := file.read(_CHUNK_SIZE):
        if cells := _XLSX_CELL.findall(tail + chunk):
            letters, row_numbers = zip(*cells, strict=True)
            column_labels.update(letters)
            row_count = max(row_count, *map(int, set(row_numbers)))
        tail = chunk[-256:]  # Longer than a start tag that the chunk boundary may split.
    column_count = 0
    for letter in max(column_labels, key=lambda name: (len(name), name), default=b""):
        column_count = 26 * column_count + letter - ord("A") + 1
    return row_count, column_count


def _read_ods_extents(file: IO[bytes]) -> list[tuple[int, int]]:
    """Return the last row and column numbers with content, for each sheet."""
    shapes = []
    row = row_count = column_count = 0
    for _, element in ElementTree.iterparse(file):
        if element.tag == f"{ODS_NAMESPACE}table-row":
            row += int(element.get(f"{ODS_NAMESPACE}number-rows-repeated", 1))
            column = 0
            for cell in element:
                column += int(cell.get(f"{ODS_NAMESPACE}number-columns-repeated", 1))
                if any(key.endswith("}value-type") for key in cell.attrib):
                    row_count, column_count = row, max(column_count, column)
            element.clear()
        elif element.tag == f"{ODS_NAMESPACE}table":
            shapes.append((row_count, column_count))
            row = row_count = column_count = 0
    return shapes
