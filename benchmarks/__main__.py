"""Run benchmarks, and write their tables into the docs, each after its marker."""

import argparse
import importlib
import pkgutil
import re
import sys
import warnings
from pathlib import Path

from benchmarks.datasets import DATASETS
from benchmarks.peer_worker import stop_worker
from benchmarks.timing import Row

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
TABLES = {
    name: table
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], "benchmarks.")
    if module.name != "benchmarks.__main__"
    for name, table in getattr(importlib.import_module(module.name), "TABLES", {}).items()
}


def format_markdown_table(rows: list[Row]) -> str:
    """Return `rows` as a Markdown table with the union of their keys as columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([row.get(column, "") for column in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--print", action="store_true", help="do not update the docs")
    parser.add_argument("--data", action="store_true", help="describe and credit the data sets")
    args = parser.parse_args()
    if args.data:
        for name, dataset in DATASETS.items():
            print(f"{name}\n  shape:  {dataset.shape}")
            print(f"  origin: {dataset.origin}\n  credit: {dataset.credit}")
        return
    if unknown_names := set(args.tables) - set(TABLES):
        parser.error(f"Unknown tables: {', '.join(unknown_names)}. Choose from {', '.join(TABLES)}")
    warnings.simplefilter("ignore")
    for name in args.tables or TABLES:
        rows = []
        try:
            for row in TABLES[name]():
                print(*row.values(), sep=" | ", flush=True)
                rows.append(row)
        except RuntimeError as error:
            sys.exit(str(error))
        stop_worker()  # Frees the models of this table.
        if not args.print:
            marker = f"<!-- {name} -->\n"
            table_pattern = re.compile(re.escape(marker) + r"(\|.*\n)*")
            for page in DOCS_DIRECTORY.glob("*.md"):
                if marker in (text := page.read_text(encoding="utf-8")):
                    text = table_pattern.sub(marker + format_markdown_table(rows), text)
                    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
