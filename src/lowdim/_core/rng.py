"""Seeds, and deterministic random number generators for kernels."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from lowdim._core.kernels import inline_in_kernel


def draw_seed(random_state: object) -> int:
    """Derive a fit's single seed from None, an int, a `RandomState` or a `Generator`."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31, dtype=np.int64))
    except ValueError:
        raise ValueError(
            "random_state must be None, an integer from 0 to 2**32 - 1, a RandomState or a "
            f"Generator, not {random_state!r}."
        ) from None


@inline_in_kernel
def hash_splitmix64(key: Any) -> Any:
    """Hash an integer to 64 pseudorandom bits with the SplitMix64 finalizer."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline_in_kernel
def draw_bounded_integer(state: Any, limit: int) -> tuple[Any, Any]:
    """Advance Knuth's 64-bit LCG; return the new state and an integer in `range(limit)`."""
    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return state, ((state >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)
