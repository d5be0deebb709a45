import numpy as np
import pytest
from helpers import assert_separated, compute_accuracy, make_blobs
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.spatial.distance import cdist, pdist
from sklearn import manifold
from sklearn.datasets import load_diabetes, load_digits

from lowdim import TSNE
from lowdim.graph.perplexity import compute_conditional_probabilities
from lowdim.layout.sampled.ellpack import build_sliced_ellpack
from lowdim.layout.sampled.optimizer import pad_columns
from lowdim.layout.tsne.gradient import TsneGradient

pytestmark = pytest.mark.usefixtures("device")
DIGITS, LABELS = load_digits(return_X_y=True)


@pytest.mark.parametrize("perplexity", [2, 10, 30])
def test_each_row_has_the_requested_perplexity(perplexity):
    distances = np.sort(np.random.default_rng(0).lognormal(size=(50, 90)))
    p = compute_conditional_probabilities(distances, perplexity)
    assert_allclose(p.sum(axis=1), 1, rtol=1e-4)
    assert_allclose(np.exp(stats.entropy(p, axis=1)), perplexity, rtol=0.01)
    slopes = np.diff(np.log(p[:, :3])) / np.diff(distances[:, :3] ** 2)
    assert_allclose(slopes[:, 0], slopes[:, 1], rtol=0.2)


@pytest.mark.parametrize("scale", [1e-4, 1, 12])
@pytest.mark.parametrize(
    ("n_components", "method", "tolerance"),
    [
        (2, "exact", 1e-4),
        (5, "exact", 1e-4),
        (1, "auto", 0.04),
        (2, "auto", 0.04),
        (2, "barnes_hut", 0.04),
        (3, "auto", 0.04),
        (6, "auto", 0.04),
    ],
)
def test_forces_match_the_exact_gradient(n_components, method, tolerance, scale):
    rng = np.random.default_rng(0)
    points = scale * (
        rng.normal(size=(8, n_components))[rng.integers(8, size=2400)]
        + 0.3 * rng.normal(size=(2400, n_components))
    )
    graph = sparse.random(2400, 2400, 0.003, "csr", np.float32, rng)
    ellpack = build_sliced_ellpack(graph)
    gradient = TsneGradient(ellpack, n_components, method, 0.5)
    gradient.compute_forces(pad_columns(points[ellpack.order]))
    q = 1 / (1 + cdist(points, points, "sqeuclidean"))
    assert gradient.q_sum == pytest.approx(q.sum() - 2400, rel=tolerance / 2)
    for actual, weights, sign, max_error in [
        (gradient.attraction, graph.toarray() * q, -1, 1e-4),
        (gradient.repulsion, q**2, 1, tolerance),
    ]:
        expected = sign * (weights.sum(axis=1)[:, None] * points - weights @ points)
        assert np.linalg.norm(
            ellpack.convert_to_row_order(actual, n_components) - expected
        ) < max_error * np.linalg.norm(expected)


def test_kl_divergence_is_accurate_and_as_low_as_in_scikit_learn():
    X = DIGITS[:400]
    model = TSNE(method="exact", random_state=0).fit(X)
    options = {"method": "exact", "random_state": 0}
    reference = manifold.TSNE(
        init=model.embedding_, learning_rate=1e-9, max_iter=300, **options
    ).fit(X)
    assert model.kl_divergence_ == pytest.approx(reference.kl_divergence_, rel=0.01)
    assert model.kl_divergence_ < 1.05 * manifold.TSNE(**options).fit(X).kl_divergence_


@pytest.mark.parametrize(("n_components", "min_accuracy"), [(1, 0.9), (2, 0.96), (3, 0.96)])
def test_transformed_digits_are_nearest_to_their_class(
    n_components, min_accuracy, small_and_large_paths
):
    model = TSNE(n_components, random_state=0).fit(DIGITS[::2])
    assert (
        compute_accuracy(model.embedding_, LABELS[::2], model.transform(DIGITS[1::2]), LABELS[1::2])
        > min_accuracy
    )


def test_exaggeration_tightens_clusters():
    X, y = make_blobs()

    def compute_relative_spread(**options):
        embedding = TSNE(random_state=0, **options).fit_transform(X)
        return embedding[y == 0].std(axis=0).mean() / embedding.std(axis=0).mean()

    assert compute_relative_spread(late_exaggeration=4) < compute_relative_spread() / 2


def test_optimizer_parameters_control_the_iterations():
    X, y = make_blobs()
    assert TSNE(max_iter=40).fit(X).n_iter_ == 40
    assert TSNE(min_grad_norm=1).fit(X).n_iter_ < 200
    stalled = TSNE(max_iter=900, learning_rate=1e-30, n_iter_without_progress=60, min_grad_norm=0)
    assert stalled.fit(X).n_iter_ == 900  # It never expands.
    assert stalled.set_params(init=X[:, :2]).fit(X).n_iter_ < 500
    assert np.abs(TSNE(learning_rate=1e-6).fit_transform(X)).max() < 0.01
    assert_separated(TSNE(metric="precomputed").fit_transform(cdist(X, X)), y)


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (DIGITS[:50], {}),
        (load_diabetes().data[:100], {}),
        (DIGITS[:50], {"max_iter": 1000, "n_components": 3}),
        (np.random.default_rng(0).random((500, 20)), {"early_exaggeration": 50}),
    ],
)
def test_embedding_expands_on_data_without_clusters(X, options, small_and_large_paths):
    embedding = TSNE(random_state=0, **options).fit_transform(X)
    assert embedding.std(axis=0).min() > 0.5
    assert stats.spearmanr(pdist(X), pdist(embedding)).statistic > 0.25


@pytest.mark.parametrize(("row_count", "late_exaggeration"), [(31, 1), (300, 4), (300, 100)])
def test_late_stage_does_not_collapse(row_count, late_exaggeration):
    X = np.random.default_rng(0).random((row_count, 20))
    embedding = TSNE(late_exaggeration=late_exaggeration, random_state=0).fit_transform(X)
    assert embedding.std() > 0.01


def test_isolated_clusters_expand_after_long_exaggeration():
    X, y = make_blobs(300)
    X[y == 0] += 100
    embedding = TSNE(max_iter=1000, random_state=0).fit_transform(X)
    assert len(np.unique(embedding, axis=0)) == len(X)
    assert min(np.linalg.eigvalsh(np.cov(embedding[y == label].T))[0] for label in range(3)) > 0.1


def test_perplexity_above_row_count_raises():
    with pytest.raises(ValueError, match=r"perplexity=50.*n_samples=30"):
        TSNE(perplexity=50).fit(make_blobs(30)[0])
