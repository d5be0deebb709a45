"""Each named metric against an independent reference, for dense and for sparse rows."""

import types

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from scipy.spatial import distance as scipy_distance
from sklearn.metrics.pairwise import haversine_distances, nan_euclidean_distances

import lowdim
from lowdim.metrics import registry
from lowdim.metrics.invariance import CANONICAL_FORMS

N, D = 14, 7
rng = np.random.default_rng(0)
REAL = rng.normal(size=(N, D)) * (rng.random((N, D)) < 0.7)
COUNTS = rng.integers(5, size=(N, D)) * (REAL != 0) + np.eye(N, D) + np.eye(N, D, -D)
BYTES = rng.integers(256, size=(N, 2))
WITH_NANS = np.where(np.eye(N, D) > 0, np.nan, REAL)
W = rng.random(D) + 0.5
VI = np.linalg.inv(np.cov(rng.normal(size=(D, 30))))
GROUND_COSTS = scipy_distance.cdist(*[rng.random((D, 2))] * 2)
norm = np.linalg.norm


def normalize_sum(x):
    return x / x.sum()


def wrap_scipy_metric(name, binarize=False, **options):
    function = getattr(scipy_distance, name)
    return lambda x, y: function(x != 0, y != 0) if binarize else function(x, y, **options)


def compute_transport_cost(x, y, cost=GROUND_COSTS):
    marginal_constraints = np.vstack(
        [np.kron(np.eye(D), np.ones(D)), np.kron(np.ones(D), np.eye(D))]
    )
    return optimize.linprog(
        cost.ravel(), A_eq=marginal_constraints, b_eq=np.append(normalize_sum(x), normalize_sum(y))
    ).fun


def compute_sinkhorn(x, y):
    K, v = np.exp(-GROUND_COSTS), np.ones(D)
    for _ in range(300):
        u = normalize_sum(x) / (K @ v)
        v = normalize_sum(y) / (K.T @ u)
    return (u[:, None] * K * v * GROUND_COSTS).sum()


def compute_hellinger(x, y):
    return norm(np.sqrt(normalize_sum(x)) - np.sqrt(normalize_sum(y))) / np.sqrt(2)


def compute_tsss(x, y):
    angle = np.arccos(1 - scipy_distance.cosine(x, y)) + np.radians(10)
    triangle = norm(x) * norm(y) * abs(np.sin(angle)) / 2
    return triangle * (norm(x - y) + abs(norm(x) - norm(y))) ** 2 * angle / 2


def compute_edit_distance(x, y):
    x, y = list(np.trim_zeros(x, "b")), list(np.trim_zeros(y, "b"))
    costs = np.add.outer(np.arange(len(x) + 1), np.arange(len(y) + 1))
    for i, j in np.ndindex(len(x), len(y)):
        costs[i + 1, j + 1] = min(
            costs[i, j] + (x[i] != y[j]), costs[i, j + 1] + 1, costs[i + 1, j] + 1
        )
    return costs[-1, -1]


def compute_ll_dirichlet(x, y):
    def compute_log_likelihood(a, b):
        return special.betaln(a, b).sum() - special.betaln(a.sum(), b.sum())

    joint = compute_log_likelihood(x, y)
    return np.sqrt(sum((joint - compute_log_likelihood(row, row)) / row.sum() for row in (x, y)))


def compute_russellrao(x, y):
    """Unlike SciPy's, it is zero between equal sets."""
    return scipy_distance.russellrao(x != 0, y != 0) * (compute_mismatch_fraction(x, y) > 0)


INDEX_DISTANCES = np.abs(np.subtract.outer(*[np.arange(D)] * 2))
LEVELS = [{c: c // size for c in range(N)} for size in (1, 2, 8)]
ANGLES = rng.uniform(-1, 1, (N, 2)) * [np.pi / 2, np.pi]
BALL = REAL / (1 + norm(REAL, axis=1).max())
POSITIVE = COUNTS + 1.0
CATEGORIES = np.arange(N, dtype=float)[:, None]


def compute_mismatch_fraction(x, y):
    return np.mean((x != 0) != (y != 0))


def compute_poincare(x, y):
    return np.arccosh(1 + 2 * norm(x - y) ** 2 / (1 - x @ x) / (1 - y @ y))


def compute_kulsinski(x, y):
    mismatches, shared = D * compute_mismatch_fraction(x, y), np.count_nonzero(x * y)
    return mismatches and (mismatches - shared + D) / (mismatches + D)


def compute_count_distance(x, y):
    counts = np.arange(*sorted([x[0], y[0]]))
    return -stats.poisson.logpmf(counts, 1.0).sum()


def wrap_with_unpackbits(function):
    return lambda x, y: function(*(np.unpackbits(row.astype(np.uint8)) for row in (x, y)))


# Name: rows, reference, and options.
CASES = {
    "euclidean": (REAL, wrap_scipy_metric("euclidean")),
    "sqeuclidean": (REAL, wrap_scipy_metric("sqeuclidean")),
    "nan_euclidean": (WITH_NANS, lambda x, y: nan_euclidean_distances([x], [y])[0, 0]),
    "manhattan": (REAL, wrap_scipy_metric("cityblock")),
    "chebyshev": (REAL, wrap_scipy_metric("chebyshev")),
    "minkowski": (REAL, wrap_scipy_metric("minkowski", p=3, w=W), {"p": 3, "w": W}),
    "seuclidean": (REAL, wrap_scipy_metric("seuclidean", V=REAL.var(axis=0, ddof=1))),
    "mahalanobis": (REAL, wrap_scipy_metric("mahalanobis", VI=VI), {"VI": VI}),
    "canberra": (REAL, wrap_scipy_metric("canberra")),
    "braycurtis": (REAL, wrap_scipy_metric("braycurtis")),
    "hamming": (COUNTS, wrap_scipy_metric("hamming")),
    "cosine": (REAL, wrap_scipy_metric("cosine")),
    "dot": (REAL, lambda x, y: min(scipy_distance.cosine(x, y), 1)),
    "true_angular": (REAL, lambda x, y: np.arccos(1 - scipy_distance.cosine(x, y)) / np.pi),
    "correlation": (REAL, wrap_scipy_metric("correlation")),
    "spearmanr": (REAL, lambda x, y: 1 - stats.spearmanr(x, y).statistic),
    "inner_product": (REAL, lambda x, y: -x @ y),
    "tsss": (REAL, compute_tsss),
    "haversine": (ANGLES, lambda x, y: haversine_distances([x], [y])[0, 0]),
    "poincare": (BALL, compute_poincare),
    "hellinger": (COUNTS, compute_hellinger),
    "softmax_hellinger": (
        REAL,
        lambda x, y: compute_hellinger(special.softmax(x), special.softmax(y)),
    ),
    "symmetric_kl": (POSITIVE, lambda x, y: (stats.entropy(x, y) + stats.entropy(y, x)) / 2),
    "jensen_shannon": (COUNTS, lambda x, y: scipy_distance.jensenshannon(x, y) ** 2),
    "ll_dirichlet": (POSITIVE, compute_ll_dirichlet),
    "wasserstein_1d": (COUNTS, lambda x, y: stats.wasserstein_distance(range(D), range(D), x, y)),
    "circular_kantorovich": (
        COUNTS,
        lambda x, y: compute_transport_cost(x, y, np.minimum(INDEX_DISTANCES, D - INDEX_DISTANCES)),
    ),
    "kantorovich": (COUNTS, compute_transport_cost, {"cost": GROUND_COSTS}),
    "sinkhorn": (COUNTS, compute_sinkhorn, {"cost": GROUND_COSTS}),
    "jaccard": (REAL, wrap_scipy_metric("jaccard", binarize=True)),
    "dice": (REAL, wrap_scipy_metric("dice", binarize=True)),
    "sokalsneath": (REAL, wrap_scipy_metric("sokalsneath", binarize=True)),
    "matching": (REAL, compute_mismatch_fraction),
    "rogerstanimoto": (REAL, wrap_scipy_metric("rogerstanimoto", binarize=True)),
    "kulsinski": (REAL, compute_kulsinski),
    "russellrao": (REAL, compute_russellrao),
    "yule": (REAL, wrap_scipy_metric("yule", binarize=True)),
    "bit_hamming": (BYTES, wrap_with_unpackbits(lambda x, y: np.sum(x != y))),
    "bit_jaccard": (BYTES, wrap_with_unpackbits(scipy_distance.jaccard)),
    "categorical": (CATEGORIES // 2, lambda x, y: x[0] != y[0]),
    "hierarchical_categorical": (
        CATEGORIES,
        lambda x, y: np.mean([level[x[0]] != level[y[0]] for level in LEVELS]),
        {"cat_hierarchy": LEVELS},
    ),
    "ordinal": (CATEGORIES, lambda x, y: abs(x[0] - y[0]) / 4, {"support_size": 4}),
    "count": (CATEGORIES, compute_count_distance),
    "string": (COUNTS, compute_edit_distance),
}


def compute_all_distances(X, metric, options=None):
    """Return the distances between different rows, in the order of `numpy.triu_indices`."""
    neighbors = lowdim.nearest_neighbors(X, N, metric=metric, metric_kwds=options, recall=1)
    return np.take_along_axis(neighbors.distances, neighbors.indices.argsort(), 1)[
        np.triu_indices(N, 1)
    ]


def test_every_metric_has_a_reference():
    assert {*CASES, "precomputed"} == {names.split()[0] for names in registry._METRICS}


@pytest.mark.parametrize("name", CASES)
def test_metric_matches_its_reference(name):
    X, reference, options = (*CASES[name], None)[:3]
    expected = [reference(X[i], X[j]) for i, j in zip(*np.triu_indices(N, 1), strict=True)]
    tolerances = {"rtol": 1e-4, "atol": 1e-6}
    assert_allclose(compute_all_distances(X, name, options), expected, **tolerances)
    metric = registry.resolve_metric(name, options, X)
    if metric.invariance is not None:
        canonical = CANONICAL_FORMS[metric.invariance](X)
        assert_allclose(compute_all_distances(canonical, name, options), expected, **tolerances)
    if metric.supports_sparse and name != "mahalanobis":
        actual = compute_all_distances(sparse.csr_array(X), name, options)
        assert_allclose(actual, expected, **tolerances)


@pytest.mark.parametrize("factors", [(57.3, 57.3), (1, 57.3), (2, 1)])
def test_haversine_rejects_angles_that_are_not_radians(factors):
    index = lowdim.NeighborIndex(3, metric="haversine").fit(ANGLES)
    for method in (index.query, index.fit):
        with pytest.raises(ValueError, match=r"numpy\.radians"):
            method(ANGLES * factors)


def test_a_saved_haversine_model_in_degrees_loads_with_a_warning(tmp_path, monkeypatch):
    degrees = np.degrees(ANGLES)
    with monkeypatch.context() as patch:  # Release 0.2.0 did not check the angles.
        patch.setattr("lowdim.metrics.parameterized._ANGLE_TOLERANCE", np.inf)
        lowdim.save(lowdim.NeighborIndex(3, metric="haversine").fit(degrees), tmp_path / "model")
    with pytest.warns(UserWarning, match=r"refit it.*numpy\.radians"):
        index = lowdim.load(tmp_path / "model")
    expected = np.sort(haversine_distances(degrees + 0.1, degrees))[:, :3]
    assert_allclose(index.query(degrees + 0.1).distances, expected, rtol=1e-5)


def test_a_function_reads_its_current_default_arguments():
    def compute_distance(x, y, scale=1.0):
        return scale * np.abs(x - y).sum()

    expected = 2 * compute_all_distances(REAL, compute_distance)
    compute_distance.__defaults__ = (2.0,)
    assert_allclose(compute_all_distances(REAL, compute_distance), expected)


SETTINGS = types.ModuleType("settings")
SETTINGS.nested = types.ModuleType("settings.nested")


def compute_scaled_distance(x, y):
    def get_weights():
        return SETTINGS.nested.weights

    return SETTINGS.scale * np.sum(get_weights() * np.abs(x - y)) / np.pi


def test_a_function_reads_module_attributes_as_they_are_at_the_fit():
    SETTINGS.scale, SETTINGS.nested.weights = np.pi, np.ones(D)
    manhattan = scipy_distance.pdist(REAL, "cityblock")
    index = lowdim.NeighborIndex(3, metric=compute_scaled_distance).fit(REAL)
    expected = index.query(COUNTS).distances
    SETTINGS.scale *= 10
    assert_allclose(compute_all_distances(REAL, compute_scaled_distance), 10 * manhattan)
    SETTINGS.nested.weights *= 2
    assert_allclose(compute_all_distances(REAL, compute_scaled_distance), 20 * manhattan)
    # Float32 queries compile the fitted function for another signature.
    assert_allclose(index.query(COUNTS.astype(np.float32)).distances, expected)
