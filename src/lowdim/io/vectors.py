"""Word vector files: word2vec's text and binary formats, and GloVe's text without a header."""

from __future__ import annotations  # `inspect.signature` would evaluate type-only imports.

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from lowdim._core.arrays import Floats
from lowdim.io.atomic import atomic_write

if TYPE_CHECKING:
    from lowdim.words.models import WordVectors

_MAX_HEADER_BYTES = 100  # Ample for two integers, and bounds the read of a file without newlines.


def is_binary(path: Path, binary: bool | None = None) -> bool:
    """Return `binary`, or if that is None, whether the suffix of `path` is `.bin`."""
    return path.suffix.lower() == ".bin" if binary is None else binary


def save_vectors(
    model: WordVectors, path: str | os.PathLike[str], binary: bool | None = None
) -> None:
    """Write a model's words and vectors in word2vec's format.

    If `binary` is None, the file is binary if `path` ends in `.bin`, and text otherwise.
    """
    with atomic_write(Path(path)) as file:
        write_vectors(model, file, is_binary(Path(path), binary))


def write_vectors(model: WordVectors, file: BinaryIO, binary: bool) -> None:
    """Write a model's words and vectors to an open `file`, in word2vec's format."""
    vectors = model.transform(model.vocabulary_).astype("<f4")
    separators = set(" \n" if binary else " \t\n")
    for word in model.vocabulary_:
        if not word or separators.intersection(word):
            raise ValueError(
                f"word2vec's format cannot hold the word {word!r}, which is empty or contains a "
                "separator. Use lowdim.save."
            )
    vector_format = b" ".join([b"%.9g"] * vectors.shape[1])
    file.write(b"%d %d\n" % vectors.shape)
    for word, vector in zip(model.vocabulary_, vectors, strict=True):
        values = vector.tobytes() if binary else vector_format % tuple(vector.tolist())
        file.write(b"%s %s\n" % (word.encode(), values))


def load_vectors(path: str | os.PathLike[str], binary: bool | None = None) -> WordVectors:
    """Read a word2vec or GloVe file as `WordVectors`. A duplicate word keeps its first vector.

    If `binary` is None, the file is binary if `path` ends in `.bin`, and text otherwise.
    """
    from lowdim.words.models import WordVectors

    words, vectors = read_vectors(Path(path), binary)
    first_rows: dict[str, int] = {}
    for row, word in enumerate(words):
        first_rows.setdefault(word, row)
    model = WordVectors()
    model.vectors_ = vectors[list(first_rows.values())]
    model.vocabulary_ = {word: index for index, word in enumerate(first_rows)}
    return model


def read_vectors(path: Path, binary: bool | None = None) -> tuple[list[str], Floats]:
    """Return the words of a file, which must be valid UTF-8, and their vectors."""
    words: list[str] = []
    vectors: list[Floats] = []
    with path.open("rb") as file:
        expected_count, dimension = _read_header(file) or (None, 0)
        if not dimension:
            file.seek(0)
        has_binary_format = is_binary(path, binary)
        entries = (
            _iter_binary_entries(file, dimension) if has_binary_format else _iter_text_entries(file)
        )
        try:
            for word, vector in entries:
                dimension = dimension or len(vector)
                if len(vector) != dimension or not dimension or not np.isfinite(vector).all():
                    raise ValueError(f"expected {dimension or 'one or more'} finite numbers")
                words.append(word.decode())
                vectors.append(vector)
        except ValueError as error:
            hint = "" if has_binary_format else " A binary file's name must end in .bin."
            raise ValueError(
                f"Entry {len(words) + 1} of {path} is not a UTF-8 word and its vector: "
                f"{error!s:.80}.{hint}"
            ) from None
    if not words or expected_count not in (None, len(words)):
        raise ValueError(
            f"{path} contains {len(words):,} words, but {expected_count or 'one or more'} were "
            "expected."
        )
    return words, np.array(vectors)


def has_vector_header(path: Path) -> bool:
    """Return whether a text file starts with word2vec's header and a vector of that dimension."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = _read_header(file)
        return header is not None and 1 < len(_split_line(file.readline())[1]) == header[1]


def _read_header(file: BinaryIO) -> tuple[int, int] | None:
    """Return the word count and the dimension, or None if the first line is not a header."""
    fields = file.readline(_MAX_HEADER_BYTES).split()
    is_header = len(fields) == 2 and all(field.isdigit() for field in fields)
    return (int(fields[0]), int(fields[1])) if is_header else None


def _iter_binary_entries(file: BinaryIO, dimension: int) -> Iterator[tuple[bytes, Floats]]:
    while word := b"".join(iter(lambda: file.read(1).strip(b" "), b"")).lstrip(b"\n"):
        yield word, np.frombuffer(file.read(4 * dimension), "<f4")


def _iter_text_entries(file: BinaryIO) -> Iterator[tuple[bytes, Floats]]:
    for word, fields in map(_split_line, filter(bytes.strip, file)):
        yield word, np.array(fields, np.float32)


def _split_line(line: bytes) -> tuple[bytes, list[bytes]]:
    """Return the word and the numeric fields. Only a space or a tab terminates the word."""
    word, *remainder = re.split(rb"[ \t]", line.lstrip(b" \t"), maxsplit=1)
    return word, b"".join(remainder).split()
