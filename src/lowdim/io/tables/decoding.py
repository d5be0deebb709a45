"""Decompress and decode a text file."""

import io
from pathlib import Path
from typing import IO

import chardet
from chardet.registry import lookup_encoding

from lowdim._core.memory import require_memory
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT, wrap_parse_errors

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MEMORY_PER_BYTE = 3  # The bytes, the decoded text and its UTF-8 exist at the same time.

_UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
# The most common code pages. Each additional one makes a few accented letters more ambiguous.
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"]
# In a table, numbers dilute chardet's confidence. Below this it can assign accented Western letters
# to another code page; a column of Cyrillic or CJK labels scores 0.05 to 0.1.
_MIN_CONFIDENCE = 0.05
_CHUNK_SIZE = 1 << 22  # Decompression exceeds max_memory by at most this many bytes.


def read_utf8(path: Path, encoding: str | None, fit_encoding: str | None) -> tuple[bytes, str]:
    """Return the file as UTF-8 with LF line endings, and its original encoding.

    If `encoding` is None it is detected. A code page in `fit_encoding` excludes the others.
    """
    raw = _read_bytes(path)
    if encoding is None:
        known = lookup_encoding(fit_encoding or "ascii") or "ascii"
        is_conclusive = known not in (*_UNICODE_ENCODINGS, "cp1250")  # It overlaps cp1252.
        guess = chardet.detect(
            raw,
            max_bytes=len(raw) + 1,
            include_encodings=_UNICODE_ENCODINGS + ([known] if is_conclusive else _CODE_PAGES),
            compat_names=False,
            no_match_encoding=None,
        )
        if (encoding := guess["encoding"]) is None:
            raise ValueError(f"{path} is not a text file. Save it as CSV, or pass --encoding.")
        is_certain = (
            is_conclusive
            or encoding in _UNICODE_ENCODINGS
            or guess["confidence"] >= _MIN_CONFIDENCE
        )
        if not is_certain and raw.decode(encoding, "replace") != raw.decode("cp1252", "replace"):
            raise ValueError(
                f"{path} is not UTF-8, and has too little text to identify its code page. Pass "
                f"--encoding cp1252 for a Western language, or else try --encoding {encoding}."
            )
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read {path} as {encoding} ({error}). Set --encoding.") from None
    return text.removeprefix("\ufeff").encode(), encoding


def _read_bytes(path: Path) -> bytes:
    """Read in chunks, since the size of a compressed file or a pipe is unknown in advance."""
    content = io.BytesIO()
    with _open_decompressed(path) as file, wrap_parse_errors(path, "text"):
        while content.write(file.read(_CHUNK_SIZE)):
            require_memory(MEMORY_PER_BYTE * content.tell(), f"Reading {path}", BLOCKWISE_READ_HINT)
    return content.getvalue()


def _open_decompressed(path: Path) -> IO[bytes]:
    # xopen would also detect by content, and misread text that starts with bzip2's magic "BZh".
    if path.suffix.lower() not in COMPRESSION_SUFFIXES:
        return path.open("rb")
    from xopen import xopen

    return xopen(path, "rb", threads=0)  # With threads, it may start a subprocess.
