"""Properties of the linear estimators. tests/test_properties.py has those of all estimators."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_low_rank
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from lowdim import PCA, ColumnSelector, RandomProjection
from lowdim._core import memory
from lowdim.linear.random_projections import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ESTIMATORS = [
    PCA(2, random_state=0),
    PCA(2, svd_solver="arpack", whiten=True, random_state=0),
    ColumnSelector(2),
    *(RandomProjection(2, method=method, random_state=0) for method in METHODS),
]


@pytest.fixture(params=ESTIMATORS, ids=str)
def model(request):
    return clone(request.param)


def convert_to_dense(rows):
    return rows.toarray() if sparse.issparse(rows) else rows


@parametrize_with_checks([PCA(), ColumnSelector(), *ESTIMATORS[1:]])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(6000, 200), (200, 6000)])
@pytest.mark.parametrize("constructor", [np.array, sparse.csr_array])
def test_result_is_independent_of_n_jobs(model, shape, constructor):
    X = constructor(np.maximum(make_low_rank(*shape) - 0.8, 0))
    with ThreadPoolExecutor(3) as pool:
        models = [clone(model).set_params(n_jobs=n_jobs) for n_jobs in (1, 2, 5)]
        expected, *results = pool.map(lambda copy: convert_to_dense(copy.fit_transform(X)), models)
    assert expected.std() > 0
    for actual in results:
        assert_array_equal(actual, expected)


def test_memory_mapped_input_is_not_copied(model, tmp_path):
    np.save(
        tmp_path / "X.npy", np.random.default_rng(0).integers(9, size=(400_000, 64), dtype="u1")
    )
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    model.set_params(n_jobs=1).fit_transform(X[:5000])
    tracemalloc.start()
    model.fit_transform(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes


@pytest.mark.parametrize(
    "estimator", [PCA(), ColumnSelector(5000), RandomProjection(5000)], ids=str
)
def test_fit_exceeding_available_memory_raises(estimator, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)
    with pytest.raises(MemoryError, match="GB"):
        estimator.fit(sparse.eye(50_000, format="csr"))
