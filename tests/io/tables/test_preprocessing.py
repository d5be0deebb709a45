import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from lowdim.io import read_table
from lowdim.io.tables.preprocessing import apply_preprocessing, build_model_input, fit_preprocessing

INCOMPLETE = np.array([[1, 0, 5], [np.nan, 2, 5], [3, 0, 5], [8, np.nan, 5]])
IMPUTED = np.array([[1, 0, 5], [4, 2, 5], [3, 0, 5], [8, 2 / 3, 5]])
SCALES = [*IMPUTED.std(axis=0)[:2], 1]


@pytest.fixture
def read_matrix(tmp_path):
    def read_matrix(X):
        (sparse.save_npz if sparse.issparse(X) else np.savez)(tmp_path / "a.npz", X)
        return read_table(tmp_path / "a.npz", allow_missing=True)

    return read_matrix


def test_dense_rows_are_imputed_and_then_standardized(read_matrix):
    table, state = fit_preprocessing(read_matrix(INCOMPLETE), "mean", scale=True)
    expected = (IMPUTED - IMPUTED.mean(axis=0)) / SCALES
    assert_allclose(build_model_input(table, state), expected, atol=1e-12)
    new_table = apply_preprocessing(read_matrix(sparse.csr_matrix(INCOMPLETE[1:2])), state, "mean")
    assert_allclose(build_model_input(new_table, state), expected[1:2], atol=1e-12)


def test_sparse_rows_remain_sparse(read_matrix):
    table, state = fit_preprocessing(read_matrix(sparse.csr_matrix(INCOMPLETE)), "mean", scale=True)
    assert_allclose(build_model_input(table, state).toarray(), IMPUTED / SCALES)


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_matrix])
def test_incomplete_rows_are_dropped(read_matrix, convert):
    table, _ = fit_preprocessing(read_matrix(convert(INCOMPLETE)), "drop", scale=False)
    assert_array_equal(sparse.csr_matrix(table.features).toarray(), INCOMPLETE[[0, 2]])
    assert table.passthrough_columns.to_pydict() == {"row": [1, 3]}
    assert "2 of 4 rows for missing values: 2, 4." in table.notes[-1]


@pytest.mark.parametrize("missing_policy", ["drop", "mean"])
def test_error_names_an_empty_column(read_matrix, missing_policy):
    with pytest.raises(ValueError, match="'column3'"):
        fit_preprocessing(read_matrix(INCOMPLETE * [1, 1, np.nan]), missing_policy, scale=False)
