"""Find the hidden columns of a worksheet. calamine reads cell values, but no column formats."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_MAX_COLUMN_COUNT = 1 << 14  # The limit of Excel and of LibreOffice.


def find_hidden_columns(path: Path, sheet_name: str) -> list[range]:
    """Return the index ranges of the hidden columns. For a binary .xls file, assume all are."""
    if not is_zipfile(path):
        return [range(_MAX_COLUMN_COUNT)]
    with ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            return list(_iter_hidden_ods_columns(archive, sheet_name))
        return list(_iter_hidden_xlsx_columns(archive, sheet_name))


def find_xlsx_sheets(archive: ZipFile) -> dict[str, str]:
    """Return the archive member of each sheet, by sheet name."""
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {entry.get("Id"): entry.attrib["Target"] for entry in relations}
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    return {
        sheet.attrib["name"]: posixpath.normpath(posixpath.join("/xl", targets[value]))[1:]
        for sheet in sheets
        # The namespace of this attribute differs between transitional and strict Office Open XML.
        for name, value in sheet.items()
        if name.endswith("}id") and value
    }


def _iter_hidden_xlsx_columns(archive: ZipFile, sheet_name: str) -> Iterator[range]:
    with archive.open(find_xlsx_sheets(archive)[sheet_name]) as file:
        for _, element in ElementTree.iterparse(file, ["start"]):
            tag = element.tag.rpartition("}")[2]
            if tag == "sheetData":  # The column formats precede the cells.
                return
            if tag == "col" and (
                element.get("hidden") in ("1", "true") or float(element.get("width", 1)) == 0
            ):
                yield range(int(element.attrib["min"]) - 1, int(element.attrib["max"]))


def _iter_hidden_ods_columns(archive: ZipFile, sheet_name: str) -> Iterator[range]:
    is_selected, start = False, 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ["start", "end"]):
            tag = element.tag.removeprefix(ODS_NAMESPACE)
            if event == "end":
                element.clear()
            elif tag == "table":
                is_selected = element.get(f"{ODS_NAMESPACE}name") == sheet_name
            elif is_selected and tag == "table-row":  # The column formats precede the rows.
                return
            elif is_selected and tag == "table-column":
                stop = start + int(element.get(f"{ODS_NAMESPACE}number-columns-repeated", 1))
                if element.get(f"{ODS_NAMESPACE}visibility", "visible") != "visible":
                    yield range(start, stop)
                start = stop
