"""Factorize labels into categories, and assign colors to them."""

import re
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from natsort import natsort_keygen, ns

from lowdim._core.arrays import Array, Doubles

# The ten colors of Petroff (2021), which are distinguishable with common color vision deficiencies.
_HEX_COLORS = "#3f90da #ffa90e #bd1f01 #94a4a2 #832db6 #a96b59 #e76300 #b9ac70 #717581 #92dadd"
_HUES = to_rgba_array(_HEX_COLORS.split())[:, :3]
PALETTE = np.vstack([_HUES, 0.55 * _HUES, 0.5 + 0.5 * _HUES])  # Base, darker and lighter.
HUE_COUNT = len(_HUES)
GRAY = (0.85, 0.85, 0.85)
SEQUENTIAL_COLORMAP = colormaps["viridis"].with_extremes(bad=GRAY)

_get_natural_key = natsort_keygen(alg=ns.IGNORECASE)


@dataclass(frozen=True)
class Categories:
    """A categorical color scale.

    `codes` has each row's index into `names` and `colors`. The first `named_count` entries are
    single categories. One more may follow, for all other categories and missing labels.
    """

    codes: Array
    names: list[str]
    colors: Doubles
    named_count: int


def is_categorical(values: Array) -> bool:
    """Return whether `values` are non-numeric, or at most `len(PALETTE)` distinct integers."""
    if values.dtype.kind not in "iuf":
        return True
    finite = values[np.isfinite(values)]
    return bool((finite == np.rint(finite)).all()) and len(np.unique(finite)) <= len(PALETTE)


def assign_category_colors(values: Array) -> Categories:
    """Assign a palette color to each of the largest categories, and gray to all other rows."""
    texts, inverse = factorize_labels(values)
    names, stripped_codes = _factorize_strings([text.strip() for text in texts])
    inverse = stripped_codes[inverse]
    size_order = np.argsort(-np.bincount(inverse), kind="stable")
    nonmissing = [code for code in size_order if names[code]]
    named = sorted(nonmissing[: len(PALETTE)], key=lambda code: _get_sort_key(names[code]))
    codes = np.full(len(names), len(named))
    codes[named] = range(len(named))
    other_count = len(nonmissing) - len(named)
    gray_labels = [f"{other_count:,} more"] if other_count else []
    gray_labels += ["missing"] if len(nonmissing) < len(names) else []
    legend = [names[code] for code in named]
    legend += [f"({', '.join(gray_labels)})"] if gray_labels else []
    colors = np.vstack([PALETTE[: len(named)], GRAY])
    return Categories(codes[inverse], legend, colors, len(named))


def factorize_labels(values: Array) -> tuple[list[str], Array]:
    """Return the distinct values as strings, and each row's index into them."""
    if values.dtype.kind in "OUT":  # Mixed types cannot be sorted, and hashing is faster.
        texts = [value if type(value) is str else _format_label(value) for value in values.tolist()]
        return _factorize_strings(texts)
    distinct, inverse = np.unique(values, return_inverse=True)
    return list(map(_format_label, distinct)), inverse


def _factorize_strings(texts: list[str]) -> tuple[list[str], Array]:
    """Return the distinct `texts` in order of first occurrence, and each one's index into them."""
    code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    codes = np.fromiter(map(code_by_text.__getitem__, texts), np.intp, len(texts))
    return list(code_by_text), codes


def _format_label(value: object) -> str:
    """Return a label as a string, which is empty for a missing value."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = str(value)
    if isinstance(value, float | np.floating):
        return "" if text == "nan" else text.removesuffix(".0")
    return "" if text in ("None", "<NA>", "NaT") and not isinstance(value, str) else text


def _get_sort_key(name: str) -> tuple[float, object]:
    """Sort numbers by value, then other names in natural order.

    `ns.REAL` alone would parse the hyphen in "type-2" as a minus sign.
    """
    number = float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf
    return number, _get_natural_key(name)
