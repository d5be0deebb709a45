import numpy as np
import pytest
import torch
from helpers import assert_separated, compute_accuracy, make_blobs, make_low_rank, run_python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, stats
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks

import lowdim
from lowdim import VAE, LinearAutoencoder, ParametricUMAP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DIGITS, LABELS = load_digits(return_X_y=True)
SMALL_PARAMS = {"hidden_layer_sizes": (32, 32), "random_state": 0}
FAST_MODELS = [
    LinearAutoencoder(max_epochs=3, random_state=0),
    VAE(max_epochs=3, **SMALL_PARAMS),
    ParametricUMAP(max_epochs=3, **SMALL_PARAMS),
]
parametrize_models = pytest.mark.parametrize(
    "model", FAST_MODELS, ids=lambda model: type(model).__name__
)


@parametrize_with_checks(FAST_MODELS)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@parametrize_models
def test_result_is_independent_of_n_jobs_and_of_the_other_rows(model):
    previous_settings = torch.get_num_threads(), torch.get_rng_state()
    serial, parallel = (clone(model).set_params(n_jobs=n_jobs).fit(DIGITS) for n_jobs in (1, 3))
    assert_array_equal(
        serial.transform(DIGITS)[5:6], parallel.transform(sparse.csr_matrix(DIGITS[5:6]))
    )
    assert torch.get_num_threads() == previous_settings[0]
    assert torch.equal(torch.get_rng_state(), previous_settings[1])


@parametrize_models
def test_divergence_and_invalid_device_raise_with_the_parameter(model):
    with pytest.raises(ValueError, match="Lower learning_rate"):
        clone(model).set_params(learning_rate=1e15).fit(DIGITS)
    with pytest.raises(ValueError, match="device='abacus'"):
        clone(model).set_params(device="abacus").fit(DIGITS)


@pytest.mark.parametrize(
    ("metric", "perturb"),
    [
        ("cosine", lambda X: X * np.geomspace(1e-30, 1e30, len(X))[:, None]),
        ("hellinger", lambda X: 5 * X),
        ("correlation", lambda X: 5 * X + 3),
        ("spearmanr", np.square),
        ("jaccard", np.sqrt),
    ],
)
def test_parametric_umap_has_the_invariances_of_its_metric(metric, perturb, tmp_path):
    X = DIGITS[:300]
    model = ParametricUMAP(metric=metric, max_epochs=150, **SMALL_PARAMS).fit(X)
    assert (
        compute_accuracy(
            model.embedding_[::2], LABELS[:300:2], model.embedding_[1::2], LABELS[1:300:2]
        )
        > 0.6
    )
    lowdim.save(model, tmp_path / "model")
    assert_allclose(
        lowdim.load(tmp_path / "model").transform(perturb(X)), model.embedding_, atol=1e-3
    )


def test_linear_autoencoder_recovers_the_pca_subspace():
    X = make_low_rank(1000, 12) * np.geomspace(100, 1, 12) + 1e4
    model, pca = LinearAutoencoder(3, random_state=0).fit(X), PCA(3).fit(X)
    assert linalg.subspace_angles(model.components_.T, pca.components_.T).max() < 0.02
    assert_allclose(
        model.inverse_transform(model.transform(X)), pca.inverse_transform(pca.transform(X)), atol=2
    )


def test_training_stops_early_when_the_validation_loss_plateaus():
    X = np.random.default_rng(0).normal(size=(2000, 30))
    assert (
        len(LinearAutoencoder(patience=2, max_epochs=400, random_state=0).fit(X).loss_curve_) < 40
    )


def test_vae_avoids_posterior_collapse_on_unscaled_columns():
    X, y = load_wine(return_X_y=True)
    Z = VAE(random_state=0).fit_transform(X)
    assert Z.std(axis=0).min() > 0.5
    assert compute_accuracy(Z[::2], y[::2], Z[1::2], y[1::2]) > 0.85


def test_elbo_is_a_tight_lower_bound_on_a_known_log_likelihood():
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(2, 10))
    axes /= np.linalg.norm(axes, axis=0)
    X = 50 * (rng.normal(size=(3000, 2)) @ axes + 0.3 * rng.normal(size=(3000, 10)))
    expected = (
        stats.multivariate_normal(cov=2500 * (axes.T @ axes + 0.09 * np.eye(10)))
        .logpdf(X[2000:])
        .mean()
    )
    assert expected - 0.3 < VAE(**SMALL_PARAMS).fit(X[:2000]).score(X[2000:]) < expected + 0.05


def test_bernoulli_vae_reconstructs_and_samples_digits():
    X = DIGITS / 16
    model = VAE(max_epochs=60, random_state=0).fit(X)
    assert model.likelihood_ == "bernoulli"
    assert compute_accuracy(X, LABELS, model.inverse_transform(model.transform(X)), LABELS) > 0.6
    assert np.abs(model.sample(2000, random_state=0).mean(axis=0) - X.mean(axis=0)).max() < 0.15
    assert VAE(beta=100, max_epochs=20, **SMALL_PARAMS).fit_transform(X).std() < 0.1
    with pytest.raises(ValueError, match="from 0 to 1"):
        VAE(likelihood="bernoulli").fit(DIGITS)


def test_parametric_umap_transforms_without_training_rows_or_pytorch(tmp_path):
    model = ParametricUMAP(decoder=True, max_epochs=100, random_state=0).fit(DIGITS[::2])
    embedding = model.transform(DIGITS[1::2])
    assert compute_accuracy(model.embedding_, LABELS[::2], embedding, LABELS[1::2]) > 0.88
    assert compute_accuracy(DIGITS, LABELS, model.inverse_transform(embedding), LABELS[1::2]) > 0.85
    lowdim.save(model, tmp_path / "model")
    code = """
        import sys, lowdim, sklearn.datasets as datasets
        embedding = lowdim.load("model").transform(datasets.load_digits().data[1:2])
        print(embedding[0, 0], "torch" in sys.modules)
    """
    assert run_python(code, tmp_path).split() == [str(embedding[0, 0]), "False"]


def test_user_defined_encoder_is_copied_trained_and_restored(tmp_path):
    def make_encoder():
        return torch.nn.Sequential(
            torch.nn.Linear(10, 32), torch.nn.Tanh(), torch.nn.Dropout(0.05), torch.nn.Linear(32, 2)
        )

    (X, y), encoder = make_blobs(), make_encoder()
    initial_weights = encoder[0].weight.clone()
    model = ParametricUMAP(encoder=encoder, max_epochs=100, random_state=0).fit(X)
    assert_separated(model.embedding_, y)
    assert torch.equal(encoder[0].weight, initial_weights)
    lowdim.save(model, tmp_path / "model")
    assert_array_equal(
        lowdim.load(tmp_path / "model", encoder=make_encoder()).transform(X), model.embedding_
    )
    with pytest.raises(ValueError, match="must give 3 values"):
        ParametricUMAP(n_components=3, encoder=encoder).fit(X)
