"""Linear springs that tie each point to an anchor, as an `ExtraTerm` of an objective."""

from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Doubles, Floats
from lowdim.layout.sampled.ellpack import SlicedEllpack, transpose_to_lanes


@dataclass(frozen=True)
class SpringTerm:
    """Adds the force `stiffness[i] * (anchors[i] - y)` to the point y of row i."""

    anchors: Floats
    stiffness: Doubles

    def bind(self, edges: SlicedEllpack, coefficients: Floats) -> None:
        """Fill `coefficients`, which are constant."""
        rows = np.column_stack([self.anchors * self.stiffness[:, None], self.stiffness])
        coefficients[:] = transpose_to_lanes(edges.convert_to_lane_order(rows), rows.shape[1])
