"""Batch-invariant products of rows with a few vectors.

BLAS rounds a row's result differently depending on the other rows in the batch.
"""

import numpy as np

from lowdim._core.arrays import Array
from lowdim._core.kernels import kernel


@kernel(writes="out", fastmath=True)
def apply_affine_map(left: Array, right: Array, offset: Array, out: Array) -> None:
    """Set `out` to `left @ right.T + offset`.

    The loop over `right` is unrolled by four, and its last row pads an incomplete group.
    """
    last = len(right) - 1
    for i in range(len(left)):
        for k0 in range(0, len(right), 4):
            k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
            row, right0, right1, right2, right3 = (
                left[i],
                right[k0],
                right[k1],
                right[k2],
                right[k3],
            )
            sum0 = sum1 = sum2 = sum3 = out.dtype.type(0)
            for j in range(len(row)):
                sum0 += row[j] * right0[j]
                sum1 += row[j] * right1[j]
                sum2 += row[j] * right2[j]
                sum3 += row[j] * right3[j]
            out[i, k3], out[i, k2] = sum3 + offset[k3], sum2 + offset[k2]
            out[i, k1], out[i, k0] = sum1 + offset[k1], sum0 + offset[k0]


def compute_row_products(left: Array, right: Array) -> Array:
    """Return `left @ right.T` with the dtype of `right`."""
    out, zeros = np.empty((len(left), len(right)), right.dtype), np.zeros(len(right), right.dtype)
    apply_affine_map(np.ascontiguousarray(left), np.ascontiguousarray(right), zeros, out)
    return out
