import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from lowdim.linear.linear_maps import multiply_dense


@pytest.mark.parametrize(
    ("input_size", "output_size"), [(3, 1), (10, 5), (40, 7), (40, 33), (1100, 70)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-11)])
def test_affine_map_matches_numpy_and_is_batch_invariant(input_size, output_size, dtype, tolerance):
    rng = np.random.default_rng(0)
    X, right = (
        rng.normal(size=(75, input_size)).astype(dtype),
        rng.normal(size=(input_size, output_size)),
    )
    center, offset = rng.normal(size=input_size), rng.normal(size=output_size)
    for rows, is_center_small in [(X, False), (X, True), (sparse.csr_matrix(X), False)]:
        out = multiply_dense(rows, right, center, is_center_small, offset)
        assert_allclose(out, (X - center) @ right + offset, atol=tolerance)
        assert_array_equal(
            multiply_dense(rows[70:71], right, center, is_center_small, offset), out[70:71]
        )
