import pickle

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from lowdim._core.input_rows import InvalidEntryError, prepare_input_rows


@pytest.mark.parametrize("convert", [np.asarray, csr_matrix])
def test_invalid_entry_error_keeps_its_location_through_pickling_and_shifting(convert):
    Y = np.ones((5, 3))
    Y[2, 1] = np.inf
    with pytest.raises(InvalidEntryError) as raised:
        prepare_input_rows(convert(Y), argument_name="Y")
    error = pickle.loads(pickle.dumps(raised.value)).shift_row(100)
    assert (error.argument_name, error.row, error.column) == ("Y", 102, 1)
    assert str(error).startswith("Y contains infinity at row 102, column 1,")
