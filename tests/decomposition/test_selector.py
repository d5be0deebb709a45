import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse

from lowdim import ColumnSelector
from lowdim.linear import pivoted_qr


def make_correlated_matrix(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 15)) @ rng.normal(size=(15, column_count))
    return np.maximum(X + rng.normal(size=X.shape), 0)


def compute_explained_fraction(X, columns):
    X = X - X.mean(axis=0)
    residuals = X - X[:, columns] @ np.linalg.lstsq(X[:, columns], X)[0]
    return 1 - np.sum(residuals**2) / np.sum(X**2)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
@pytest.mark.parametrize("constructor", [np.array, sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 1e8])
@pytest.mark.parametrize("pass_cost", [0, 1e9])
def test_selected_columns_match_lapack_pivots(shape, constructor, offset, pass_cost, monkeypatch):
    monkeypatch.setattr(pivoted_qr, "_PASS_COST", pass_cost)
    X = make_correlated_matrix(*shape)
    expected = linalg.qr(X - X.mean(axis=0), pivoting=True)[2][:12]
    model = ColumnSelector(12).fit(rows := constructor(X + offset))
    assert_array_equal(model.columns_, expected)
    assert_array_equal(model.get_support(indices=True), np.sort(expected))
    expected_fractions = [compute_explained_fraction(X, expected[: k + 1]) for k in range(12)]
    assert_allclose(np.cumsum(model.explained_variance_ratio_), expected_fractions, rtol=1e-6)
    assert abs(model.transform(rows) - rows[:, np.sort(expected)]).max() == 0


def test_variance_fraction_selects_the_fewest_pivots():
    columns = ColumnSelector(0.97).fit(X := make_correlated_matrix(300, 150)).columns_
    assert (
        compute_explained_fraction(X, columns[:-1]) <= 0.97 < compute_explained_fraction(X, columns)
    )


def test_default_drops_only_constant_and_dependent_columns():
    a, b, c = np.random.default_rng(0).normal(size=(3, 100))
    frame = pd.DataFrame({"constant": 0.1, "a": 9 * a, "multiple": a, "b": 3 * b, "sum": a + b})
    model = ColumnSelector().fit(frame := frame.assign(tiny=1e-9 * c))
    assert list(model.get_feature_names_out()) == ["a", "b", "tiny"]
    assert_allclose(model.explained_variance_ratio_.sum(), 1)
    assert sorted(ColumnSelector(6).fit(frame).columns_) == list(range(6))
