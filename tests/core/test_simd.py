import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lowdim._core import microkernels, topk
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, load, store


@kernel(writes="out", cache=False)
def apply_functions(x, exponent, out):
    for offset in range(0, len(x), SIMD_WIDTH):
        store(out[0], offset, load(x, offset) ** exponent)
        store(out[1], offset, math.exp(-load(x, offset)))


@pytest.mark.parametrize("exponent", [-1, -0.105, 0, 0.9])
def test_power_and_exp_match_numpy(exponent):
    x = np.geomspace(1e-6, 1e6, 4096, dtype=np.float32)
    out = np.empty((2, len(x)), np.float32)
    apply_functions(x, np.float32(exponent), out)
    assert_allclose(out[0], x.astype(float) ** exponent, rtol=0.007 + 0.03 * abs(exponent))
    assert_allclose(out[1], np.exp(-x.astype(float)), rtol=1e-4, atol=1e-29)


@kernel(writes="out", cache=False)
def multiply_int8(rows, panel, out):
    microkernels.compute_int8_product_tile(rows, 0, panel, out, 0, microkernels.PANEL_WIDTH)
    for offset in range(0, out.size, SIMD_WIDTH):
        store(out, offset, microkernels.convert_int8_products(load(out, offset), 70_001))


@pytest.mark.parametrize("use_extreme_values", [False, True])
def test_int8_tile_is_exact(use_extreme_values):
    rng, limit = np.random.default_rng(0), microkernels.INT8_LIMIT
    signed = rng.integers(-limit, limit + 1, (8, 64)).astype(np.int8)
    unsigned = rng.integers(0, 2 * limit + 1, (32, 64)).astype(np.uint8)
    if use_extreme_values:
        signed[:4], signed[4:], unsigned[:] = limit, -limit, 2 * limit
    out = np.empty((8, 32), np.float32)
    multiply_int8(signed.view(np.float32), unsigned.view(np.float32).T.copy(), out)
    error = out + 70_001 - signed.astype(int) @ unsigned.astype(int).T
    assert not (error % 2**16 if microkernels.get_max_code_norm() < 1e9 else error).any()


@kernel(writes="buffers", cache=False)
def push_all_scores(scores, k, buffers):
    for start in range(0, len(scores), 256):
        topk.push_candidates(buffers, 0, k, scores[start:], 256, start)


@pytest.mark.parametrize("k", [1, 7, 24, 40, 64, 65, 300])
@pytest.mark.parametrize("score_limit", [5, 10**6])
def test_topk_buffer_holds_the_lowest_scores(k, score_limit):
    rng = np.random.default_rng(k)
    scores = rng.integers(1, score_limit, 1024).astype(np.float32)
    scores[rng.random(1024) < 0.1] = np.nan
    buffers = topk.allocate_topk_buffers(1, k)
    push_all_scores(scores, k, buffers)
    indices = topk.get_indices(buffers.sort_top_k(k))[0]
    assert_array_equal(scores[indices], np.sort(scores)[:k])
    assert len(set(indices)) == k
