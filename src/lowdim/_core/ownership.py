"""Decide whether a fitted model copies its training rows or refers to the caller's array."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_is_borrowing: ContextVar[bool] = ContextVar("is_borrowing", default=False)


@contextmanager
def borrow_rows() -> Iterator[None]:
    """Let fits refer to their input. The caller must not modify it while it uses those models."""
    with _is_borrowing.set(True):
        yield


def is_referable(X: object) -> bool:
    """Return whether `X` is borrowed, or is read-only down to the array that owns its memory.

    A read-only view of a writable array, of a file or of another library's buffer can change.
    """
    if _is_borrowing.get():
        return True
    while isinstance(X, np.ndarray) and not X.flags.writeable:
        if X.flags.owndata:
            return True
        X = X.base
    return False
