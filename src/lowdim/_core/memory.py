"""Memory budgets: raise `MemoryError` before starting work that cannot fit."""

import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

import psutil

from lowdim._core.arrays import Array
from lowdim._core.cgroups import read_cgroup_headroom

# Requests up to this size skip the query of system memory, whose file reads would dominate a small
# `transform`. It is less than the interpreter and its libraries already occupy.
_UNCHECKED_BYTES = 1 << 26
_MIN_MEMORY_LIMIT = 1e6  # A smaller `max_memory`, such as 8, almost certainly lacks its unit.


@dataclass
class _MemoryBudget:
    """A job's limit and reservations, in bytes."""

    limit: float
    peak: float = 0.0
    """The largest estimate for the entire job."""
    reservations: list[tuple[weakref.ref[object], float]] = field(default_factory=list)
    """The owner and size of each reservation in addition to `peak`."""
    capacity: float | None = None
    """The most memory observed to be available to the job, including its own allocations."""

    @property
    def reserved_bytes(self) -> float:
        """The peak plus the reservations whose owners are alive."""
        return self.peak + sum(size for owner, size in self.reservations if owner() is not None)

    def measure_available_bytes(self, reserved_bytes: float) -> float:
        """Return the bytes available beyond `reserved_bytes`, which may be partly allocated."""
        available_bytes = get_available_memory()
        if self.capacity is None:  # Earlier reservations were too small to trigger a measurement.
            self.capacity = available_bytes + self.reserved_bytes
        self.capacity = max(self.capacity, available_bytes)
        return min(available_bytes, self.capacity - reserved_bytes)


_active_budget: ContextVar[_MemoryBudget | None] = ContextVar("active_budget", default=None)


def _get_budget() -> _MemoryBudget:
    return _active_budget.get() or _MemoryBudget(math.inf)


def parse_size(value: object) -> float:
    """Convert a number, or a string such as "3GB" or "500 MiB", to bytes. None is infinity."""
    size = math.inf if value is None else math.nan
    if isinstance(value, str):
        import bitmath

        with suppress(ValueError):
            size = float(bitmath.parse_string(value.strip(), bitmath.SI, strict=False).bytes)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not size >= _MIN_MEMORY_LIMIT:
        raise ValueError(
            f"max_memory must be a size of at least 1 MB, in bytes or such as '8GB', not {value!r}."
        )
    return size


def format_size(size: float) -> str:
    """Format bytes as MB or GB, rounded up so that a reported size suffices as `max_memory`."""
    return f"{math.ceil(size / 1e6)} MB" if size < 1e9 else f"{math.ceil(size / 1e8) / 10:,} GB"


@contextmanager
def limit_memory(max_memory: float | str | None) -> Iterator[None]:
    """Start a budget with the smaller of `max_memory` and the enclosing budget's limit."""
    with _active_budget.set(_MemoryBudget(min(parse_size(max_memory), _get_budget().limit))):
        yield


def get_available_memory() -> float:
    """Return the bytes that the machine and the process's control groups can still provide."""
    return min(float(psutil.virtual_memory().available), read_cgroup_headroom())


def fits_in_memory(size: float, reserved_bytes: float = 0) -> bool:
    """Return whether `size` bytes beyond `reserved_bytes` are within the limit and available."""
    budget, total = _get_budget(), size + reserved_bytes
    return total <= budget.limit and (
        total <= _UNCHECKED_BYTES or size <= budget.measure_available_bytes(reserved_bytes)
    )


def _raise_if_over_budget(size: float, job: str, remedy: str, reserved_bytes: float) -> None:
    if fits_in_memory(size, reserved_bytes):
        return
    budget = _get_budget()
    available_bytes = budget.measure_available_bytes(reserved_bytes) + reserved_bytes
    if budget.limit < available_bytes:
        constraint = f"max_memory allows {format_size(budget.limit)}"
    else:
        constraint = f"only {format_size(available_bytes)} is available"
    required = format_size(size + reserved_bytes)
    raise MemoryError(f"{job} needs about {required} of memory, but {constraint}. {remedy}")


def require_memory(size: float, job: str, remedy: str) -> None:
    """Reserve `size` bytes as the job's peak, or raise `MemoryError` with `job` and `remedy`."""
    _raise_if_over_budget(size, job, remedy, 0)
    budget = _get_budget()
    budget.peak = max(budget.peak, size)


def require_additional_memory(size: float, job: str, remedy: str, owner: object = None) -> None:
    """Raise `MemoryError` unless `size` bytes fit in addition to the job's reservations.

    They stay reserved while `owner` is alive. Without an owner they are treated as temporary.
    """
    _raise_if_over_budget(size, job, remedy, _get_budget().reserved_bytes)
    if owner is not None:
        _get_budget().reservations.append((weakref.ref(owner), size))


def try_allocate_optional(size: float, allocate: Callable[[], Array]) -> Array | None:
    """Return `allocate()`, an optional cache of `size` bytes, or None if it exceeds the budget."""
    budget = _get_budget()
    if not fits_in_memory(size, budget.reserved_bytes):
        return None
    array = allocate()
    budget.reservations.append((weakref.ref(array), size))
    return array
