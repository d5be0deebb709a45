"""Stratified SGD (Gemulla et al. 2011): parallel updates that do not depend on the thread count.

Words are assigned to groups by their index modulo `GROUP_COUNT`. A block holds the updates between
one group of words and one group of contexts. The blocks on a cyclic diagonal of the group matrix,
a stratum, share no vectors and run in parallel.
"""

from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Floats, Longs, allocate_aligned_zeros
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SIMD_WIDTH, load, reduce_sum, splat
from lowdim._core.threads import run_parallel_blocks

# The maximum thread count of training. More groups mean smaller blocks and more barriers, and the
# count must be fixed because it determines the update order.
GROUP_COUNT = 8
BLOCK_COUNT = GROUP_COUNT**2
_MAX_SERIAL_UPDATES = 1 << 16  # Fewer updates take less time than dispatching them to threads.


def run_strata(
    update_blocks: Callable[[Longs], object], update_count: int, rng: np.random.Generator
) -> None:
    """Pass every block index to `update_blocks` once, with the strata in random order.

    A block's index is `word_group * GROUP_COUNT + context_group`. `update_count` is the total over
    all blocks.
    """
    groups, shifts = np.arange(GROUP_COUNT), rng.permutation(GROUP_COUNT)[:, None]
    strata = groups * GROUP_COUNT + (groups + shifts) % GROUP_COUNT
    if update_count <= _MAX_SERIAL_UPDATES:
        update_blocks(strata.ravel())
        return

    def run_stratum(blocks: Longs) -> None:
        run_parallel_blocks(GROUP_COUNT, 1, lambda start, stop: update_blocks(blocks[start:stop]))

    for stratum in strata:
        run_stratum(stratum)


def initialize_vectors(
    word_count: int, n_components: int, scale: float, rng: np.random.Generator
) -> Floats:
    """Return vectors with entries uniform in ±`scale`, zero-padded to a multiple of 16."""
    vectors = allocate_aligned_zeros(word_count, -(-n_components // SIMD_WIDTH) * SIMD_WIDTH)
    vectors[:, :n_components] = (2 * rng.random((word_count, n_components), np.float32) - 1) * scale
    return vectors


@inline_in_kernel
def compute_dot_product(a: Floats, b: Floats, padded_size: int) -> np.float32:
    """Return the dot product of two padded vectors."""
    products = splat(0)
    for offset in range(0, padded_size, SIMD_WIDTH):
        products += load(a, offset) * load(b, offset)
    return reduce_sum(products)
