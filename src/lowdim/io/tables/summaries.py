"""Find rows that aggregate other rows, such as a spreadsheet's total or average."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array
from lowdim.io.tables.arrow_conversion import convert_to_text
from lowdim.io.tables.number_parsing import MISSING_PATTERN, match_fields
from lowdim.io.tables.table import Table, TextColumns

type Statistic = Callable[[Array], float]

_TOTAL_WORDS = (
    r"totals?|totale|subtotals?|sum|summe|gesamt\w*|somme|suma|итого|всего|合計|合计|总计"
)
_MEAN_WORDS = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее|平均"
_TOTAL_OR_MEAN_WORDS = f"{_TOTAL_WORDS}|{_MEAN_WORDS}"
_STATISTICS: dict[str, list[Statistic]] = {
    f"{_TOTAL_WORDS}|all|overall": [np.sum, np.mean],  # A total row often averages its rates.
    _MEAN_WORDS: [np.mean],
    "median": [np.median],
    "min|minimum": [np.min],
    "max|maximum": [np.max],
    r"sd|std\.? ?(?:dev)?|st\.? ?dev|standard deviation": [np.std, partial(np.std, ddof=1)],
    "sem?|standard error": [lambda values: values.std(ddof=1) / len(values) ** 0.5],
    "var|variance": [np.var, partial(np.var, ddof=1)],
    "count|n": [len],
}
_SAMPLE_COLUMN_COUNT = 64  # Enough to rule out a coincidence, and fast for a wide table.
_MAX_LABEL_COUNT = 1000  # More rows with such labels are a category; this bounds the work.
_MIN_ROW_COUNT = 5  # The statistic of fewer rows often equals another row by chance.
_MAX_FOOTER_ROW_COUNT = 8  # As many statistics as pandas' `describe` computes.
_MIN_MATCHING_FRACTION = 0.75  # Below 1, since a row may also sum an ID or weight a mean.


def find_summary_rows(
    text: TextColumns, numbers: dict[int, Array], decimal: str, check_footer: bool
) -> dict[int, str]:
    """Return the label of each row whose label and values both identify it as a summary.

    `numbers` maps indices to parsed columns. If `check_footer`, a last row for which only the
    label or only the values identify it raises `ValueError`.
    """
    row_count = len(text.columns[0])
    numeric_indices = [
        j for j, values in numbers.items() if 2 * np.isfinite(values).sum() > row_count
    ]
    sample = {j: numbers[j] for j in numeric_indices[-_SAMPLE_COLUMN_COUNT:]}
    if not sample:
        return {}
    text_indices = sorted(set(range(len(text.names))) - set(numeric_indices))
    # A label can also replace the ID or the first number of its row.
    label_indices = {*text_indices[:_SAMPLE_COLUMN_COUNT], 0}
    labels = _find_labels([text.columns[j] for j in sorted(label_indices)])
    if row_count <= _MIN_ROW_COUNT:
        labels = {
            row: label for row, label in labels.items() if _has_label(label, _TOTAL_OR_MEAN_WORDS)
        }
    is_data = np.ones(row_count, bool)
    is_data[list(labels)] = False

    def compare_row(row: int, rows: Array | slice, statistics: list[Statistic]) -> Array:
        """Return, by column, whether `row` matches a statistic, and whether that is significant."""
        results = []
        for j, column in sample.items():
            values = column[rows][np.isfinite(column[rows])]
            if np.isfinite(column[row]) and len(values) > 1:
                tolerance = _get_rounding_error(text.columns[j][row].as_py(), decimal)
                # The rounding errors of n terms sum to a deviation of 0.58 sqrt(n) tolerances.
                error = min(
                    abs(statistic(values) - column[row])
                    / (2 * len(values) ** 0.5 if statistic is np.sum else 1)
                    for statistic in statistics
                )
                is_match = error <= tolerance + 1e-6 * abs(column[row])
                # A data row is this close to the mean in about 4% of columns.
                results.append((is_match, tolerance < 0.05 * values.std()))
        return np.array(results, bool).reshape(-1, 2).T

    def is_aggregate(row: int, rows: Array | slice, statistics: list[Statistic]) -> bool:
        is_match, is_significant = compare_row(row, rows, statistics)
        # With few distinct values, a data row can equal the minimum or the median by chance.
        is_plausible = is_significant.any() or row >= row_count - _MAX_FOOTER_ROW_COUNT
        return bool(is_plausible and len(is_match) and is_match.mean() >= _MIN_MATCHING_FRACTION)

    summaries, group_start, label_counts = {}, 0, Counter(labels.values())
    for row, label in labels.items():
        statistics = next(
            functions for words, functions in _STATISTICS.items() if _has_label(label, words)
        )
        # A repeated label is a subtotal or a category, such as the rating "Average".
        scopes = [is_data, is_data & (np.arange(row_count) < row)] * (label_counts[label] == 1)
        if any(is_aggregate(row, rows, statistics) for rows in scopes) or (
            _has_label(label, _TOTAL_WORDS) and is_aggregate(row, slice(group_start, row), [np.sum])
        ):
            summaries[row] = label
        group_start = row + 1
    last_row = row_count - 1
    if check_footer and last_row not in summaries:
        label = labels.get(last_row, "")
        text_count = sum(
            not match_fields(text.columns[j][last_row:], MISSING_PATTERN)[0] for j in label_indices
        )
        is_labeled = label_counts[label] == text_count == 1
        is_match, is_significant = compare_row(last_row, slice(last_row), [np.sum, np.mean])
        if (
            (is_labeled and _has_label(label, _TOTAL_OR_MEAN_WORDS))
            or any(row >= row_count - _MAX_FOOTER_ROW_COUNT for row in summaries)
            or (
                row_count > _MIN_ROW_COUNT
                and (is_match & is_significant).sum() >= 3
                and is_match.mean() >= _MIN_MATCHING_FRACTION
            )
        ):
            raise ValueError(
                f"{text.locate_row(last_row)} may be a total or another summary of the rows above. "
                "Pass --skip-footer with the number of lines to skip, or --skip-footer 0 to keep "
                "it."
            )
    return summaries


def check_last_row(table: Table) -> None:
    """Raise `ValueError` if the last row of a typed table is a labeled total or average."""
    row_count, features = table.features.shape[0], table.features
    if row_count <= _MIN_ROW_COUNT or not isinstance(features, np.ndarray):
        return
    fields = [
        convert_to_text(column[-1:]).fill_null("")[0].as_py()
        for column in table.passthrough_columns.columns
    ]
    if label := next(
        (field for field in fields if _has_label(field, f"{_TOTAL_OR_MEAN_WORDS}|all")), None
    ):
        sample = features[:, -_SAMPLE_COLUMN_COUNT:]
        sums = sample[:-1].sum(axis=0, dtype=np.float64)
        is_match = np.isclose(sample[-1], [sums, sums / (row_count - 1)], rtol=1e-3).any(axis=0)
        if is_match.mean() >= _MIN_MATCHING_FRACTION:
            raise ValueError(
                f"{table.locate_row(row_count - 1)} ({label!r}) is a summary of the rows above. "
                "Save the table without it."
            )


def _make_label_pattern(words: str) -> str:
    """Match a label such as "Total", "Grand total:", "North total" or "Mean (n=12)"."""
    return rf"(?i:(?:.{{1,40}} )?(?:{words})\.?(?: ?\(.*\))?:?)"


def _has_label(label: str, words: str) -> bool:
    return bool(match_fields(pa.chunked_array([[label]]), _make_label_pattern(words))[0])


def _find_labels(columns: list[pa.ChunkedArray]) -> dict[int, str]:
    """Return the fields that name a statistic, by ascending row index."""
    pattern, labels = _make_label_pattern("|".join(_STATISTICS)), dict[int, str]()
    for column in columns:
        is_label = match_fields(column, pattern)
        if 0 < is_label.sum() <= _MAX_LABEL_COUNT:
            rows, fields = np.flatnonzero(is_label).tolist(), column.filter(is_label).to_pylist()
            labels |= {row: field.strip() for row, field in zip(rows, fields, strict=True)}
    return dict(sorted(labels.items()))


def _get_rounding_error(field: str, decimal: str) -> float:
    """Return half a unit in the last digit of the number in `field`."""
    mantissa, _, exponent = field.strip().lower().partition("e")
    return float(f"0.5e{int(exponent or 0) - len(mantissa.partition(decimal)[2])}")
