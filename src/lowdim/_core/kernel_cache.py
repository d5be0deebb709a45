"""A disk cache of compiled kernels that tolerates corrupt files and concurrent writers.

Numba numbers its data files through a shared index, so two processes can give one number to two
signatures. Here each entry is one checksummed file that is named by its key, and there is no index.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_CHECKSUM_SIZE = hashlib.sha256().digest_size


@functools.cache
def _compute_source_digest() -> str:
    """Hash every module of the package that mentions Numba or imports the kernel decorators.

    A constant that a kernel reads must be defined in such a module; otherwise an edit to it leaves
    stale machine code in the cache.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if b"numba" in source or b"lowdim._core.kernels" in source:
            digest.update(source)
    return digest.hexdigest()


def compute_function_digest(function: Any) -> str:
    """Hash a function's location, bytecode, defaults and closure values, equally in every process.

    Numba pickles a nested function with its code object. Those bytes depend on whether its module
    was loaded from source or from bytecode, so the second process would miss the first's entries.
    """
    code = function.__code__
    values = (function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ()))
    location = function.__module__, code.co_qualname, code.co_firstlineno
    return hashlib.sha256(repr((location, code.co_code, _describe(values))).encode()).hexdigest()


def _describe(value: Any) -> object:
    if type(value) is tuple:
        return tuple(map(_describe, value))
    if isinstance(value, FunctionType) and str(value.__module__).startswith("lowdim."):
        return compute_function_digest(value)
    return dumps(value)


class _EntryFiles(IndexDataCacheFile):
    """An entry is a checksum, then a pickle. A stale or corrupt entry is a cache miss."""

    def __init__(self, directory: str, prefix: str) -> None:
        super().__init__(directory, prefix, _compute_source_digest())
        self.prefix = Path(directory, prefix)

    def _get_path(self, key: Any) -> Path:
        return Path(f"{self.prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, key: Any, payload: bytes) -> bytes:
        header = repr((numba.__version__, self._source_stamp, key)).encode()
        return hashlib.sha256(header + payload).digest()

    def load(self, key: Any) -> Any:
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        return pickle.loads(payload) if checksum == self._compute_checksum(key, payload) else None

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(str(self._get_path(key))) as file:  # An atomic rename.
            file.write(self._compute_checksum(key, payload) + payload)


class KernelCache(FunctionCache):
    """Keyed on all kernel source in the package, because functions are inlined across files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _EntryFiles(self.cache_path, self._impl.filename_base)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        digest = compute_function_digest(self._py_func)
        return signature, codegen.magic_tuple(), digest, bool(numba.config.BOUNDSCHECK)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load an entry without importing Numba's library of implementations, which takes 0.3 s.

        Compiled code only links to Numba's runtime. After a miss, the compiler imports the rest.
        """
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # After a failed write, the next process recompiles.
            super().save_overload(signature, data)


def require_writable_cache() -> None:
    """Raise OSError if there is no directory in which compiled code can be stored."""
    try:
        KernelCache(require_writable_cache)
    except RuntimeError:
        raise OSError("No kernel cache directory is writable. Set NUMBA_CACHE_DIR.") from None
