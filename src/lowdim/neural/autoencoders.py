"""The linear autoencoder (Baldi and Hornik 1989) and the VAE (Kingma and Welling 2014).

Both standardize their input, and the VAE selects its likelihood from the range of the values.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field
from typing import Self

import numpy as np
from scipy import special

from lowdim._core.arrays import Array, Doubles, Floats, Matrix, MatrixLike, is_sparse
from lowdim._core.estimator import RandomStateLike, define_estimator
from lowdim._core.input_rows import find_first_entry
from lowdim._core.memory import require_memory
from lowdim._core.rng import draw_seed
from lowdim._core.schema import ArrayField, ChoiceField, NumberField
from lowdim._core.validation import check_choice, check_integer, check_number
from lowdim.linear.blocks import read_dense_block
from lowdim.neural.base import Network
from lowdim.neural.layers import initialize_random_layers, run_layers
from lowdim.neural.state import build_network_schema

# The strided sample for choosing the likelihood and the initial output bias. Both are coarse
# statistics, so more rows would cost time without changing them much.
_SAMPLE_ROWS = 2000
# likelihood="auto" counts a value as binary unless it is within this distance of 0.5. A larger
# margin sends more data with soft edges, such as images, to the Gaussian likelihood.
_NONBINARY_MARGIN = 0.45
_MIN_PROBABILITY = 1e-3  # Keeps the initial logit of a constant column finite, at about 7.
# The ranges to which `VariationalLoss` clamps the log standard deviations during training.
_LOG_STD_RANGE, _MIN_LOG_NOISE_STD = (-10, 3), -5


@define_estimator
class LinearAutoencoder(Network):
    r"""Two linear maps, trained by gradient descent to minimize :math:`|x - D E x|^2`.

    They span PCA's subspace (Baldi and Hornik 1989), but the components are neither ordered nor
    orthogonal.

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the latent code.
    max_epochs : int or None, default=None
        Passes over the rows. The default is 10 to 30, depending on the estimator, and at least
        1,500 steps.
    batch_size : int, default=256
    learning_rate : float, default=0.01
        Adam's peak learning rate.
    patience : int or None, default=10
        Stop when the validation loss has not decreased for this many of the 40 evaluations. None,
        or fewer than 2,000 rows, disables the validation set and early stopping.
    device : str, default="cpu"
        The PyTorch device for training.
    random_state : int, RandomState, Generator or None, default=None
        Fixes the result on one machine's CPU.
    n_jobs : int or None, default=-1
        Threads, of which each processes 128 rows of a batch. It never changes the result.
    verbose : bool, default=False
        Show a progress bar on standard error.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The decoder's weights, in the units of the input.
    loss_curve_ : ndarray
        The loss at each evaluation.
    """

    n_components: int = 2
    _: KW_ONLY
    max_epochs: int | None = None
    batch_size: int = 256
    learning_rate: float = 0.01
    patience: int | None = 10
    device: str = "cpu"
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    components_: Array = field(init=False)

    state_schema = build_network_schema({"components_": ArrayField("n_components n_features")})

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Train on the rows of `X`, dense or sparse; `y` is ignored."""
        from lowdim.neural.losses import Autoencoder

        with self._training_context(X) as (matrix, options, rng):
            self._fit_standardization(matrix, rng)
            widths = [matrix.shape[1], self.n_components]
            encoder = initialize_random_layers(widths, rng)
            decoder = initialize_random_layers(widths[::-1], rng)
            model = Autoencoder(encoder, decoder, self._make_batch_reader(matrix), options.device)
            self._train(model, matrix.shape[0], options, rng)
            self.components_ = self._decoder_weights[0] * self._input_scale
        return self


@define_estimator
class VAE(Network):
    r"""A variational autoencoder (Kingma and Welling 2014). It maximizes

    .. math:: E_{q(z|x)} \log p(x|z) - \beta KL(q(z|x) \| N(0, I))

    `transform` returns the mean of the posterior q, and `inverse_transform` that of p.

    Parameters
    ----------
    n_components : int, default=2
    likelihood : {"auto", "bernoulli", "gaussian"}, default="auto"
        "gaussian" standardizes the columns, and learns one noise variance for all. "auto" is
        "bernoulli" if all values are in [0, 1], and most are close to 0 or 1.
    beta : float, default=1.0
        The weight of the KL divergence from the prior.
    hidden_layer_sizes : tuple of int, default=(256, 128)
        The encoder's hidden layers. The decoder has them in reverse order.
    learning_rate : float, default=0.004
    max_epochs, batch_size, patience, device, random_state, n_jobs, verbose
        As for `LinearAutoencoder`.

    Attributes
    ----------
    likelihood_ : str
    loss_curve_ : ndarray
    """

    _default_epochs = 10

    n_components: int = 2
    _: KW_ONLY
    likelihood: str = "auto"
    beta: float = 1.0
    hidden_layer_sizes: int | Sequence[int] = (256, 128)
    max_epochs: int | None = None
    batch_size: int = 256
    learning_rate: float = 0.004
    patience: int | None = 10
    device: str = "cpu"
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    likelihood_: str = field(init=False)
    _log_noise_std: float = field(init=False)

    state_schema = build_network_schema(
        {
            "likelihood_": ChoiceField(("bernoulli", "gaussian")),
            "log_noise_std": NumberField(-np.inf, attribute="_log_noise_std"),
        },
        outputs_per_component=2,
    )

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Train on the rows of `X`, dense or sparse; `y` is ignored."""
        from lowdim.neural.losses import VariationalLoss

        beta = check_number("beta", self.beta)
        with self._training_context(X) as (matrix, options, rng):
            row_count, column_count = matrix.shape
            self.likelihood_ = self._select_likelihood(matrix)
            encoder_widths = self._get_layer_widths(column_count, 2 * self.n_components)
            decoder_widths = self._get_layer_widths(self.n_components, column_count, reverse=True)
            encoder = initialize_random_layers(encoder_widths, rng)
            decoder = initialize_random_layers(decoder_widths, rng)
            if is_bernoulli := self.likelihood_ == "bernoulli":
                self._input_center = np.zeros(1, np.float32)
                self._input_scale = np.ones(1, np.float32)
                means = read_dense_block(_sample_rows(matrix)).mean(axis=0)
                decoder[-1][:] = special.logit(
                    np.clip(means, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
                )
            else:
                self._fit_standardization(matrix, rng, per_column=True)
            read_batch = self._make_batch_reader(matrix)
            model = VariationalLoss(
                encoder, decoder, read_batch, options.device, bernoulli=is_bernoulli, beta=beta
            )
            self._train(model, row_count, options, rng)
            self._log_noise_std = max(model.log_noise_std.item(), _MIN_LOG_NOISE_STD)
        return self

    def _select_likelihood(self, matrix: Matrix) -> str:
        likelihood = check_choice("likelihood", self.likelihood, ("auto", "bernoulli", "gaussian"))
        invalid_entry = find_first_entry(matrix, lambda values: (values < 0) | (values > 1))
        if likelihood == "bernoulli" and invalid_entry:
            row, _, value = invalid_entry
            raise ValueError(
                f"likelihood='bernoulli' requires values from 0 to 1, but row {row} has "
                f"{value:g}. Scale X, or use likelihood='gaussian'."
            )
        if likelihood != "auto":
            return likelihood
        sample = _sample_rows(matrix)
        values = sample.data if is_sparse(sample) else sample
        nonbinary_count = np.sum(np.abs(values - 0.5) < _NONBINARY_MARGIN)
        is_continuous = invalid_entry or nonbinary_count > np.prod(sample.shape) / 2
        return "gaussian" if is_continuous else "bernoulli"

    def _decode(self, codes: Floats) -> Floats:
        outputs = super()._decode(codes)
        return special.expit(outputs) if self.likelihood_ == "bernoulli" else outputs

    def sample(self, n_samples: int = 1, random_state: RandomStateLike = None) -> Doubles:
        """Return the means of p(x|z) for latent codes drawn from the prior."""
        self._require_fit("loss_curve_")
        shape = check_integer("n_samples", n_samples, 1), self._n_features_out
        total_width = sum(self._get_layer_widths(self._n_features_out, self.n_features_in_))
        require_memory(16 * shape[0] * total_width, f"n_samples={n_samples}", "Sample in batches.")
        rng = np.random.default_rng(draw_seed(random_state))
        return self.inverse_transform(rng.normal(size=shape))

    def score_samples(self, X: MatrixLike) -> Doubles:
        """Return each row's ELBO in nats, with `beta=1` and in the units of the input.

        The expectation uses the same four antithetic samples, of mean 0 and variance 1, for every
        row, so the score is deterministic.
        """
        return self._apply_to_input(X, self._compute_elbo)

    def score(self, X: MatrixLike, y: object = None) -> float:
        """Return the mean ELBO."""
        return float(self.score_samples(X).mean())

    def _compute_elbo(self, rows: Floats) -> Doubles:
        mean, raw_log_std = np.hsplit(run_layers(self._encoder_weights, rows), 2)
        log_std = np.clip(raw_log_std, *_LOG_STD_RANGE).astype(np.float64)
        second_moments = np.square(mean, dtype=np.float64) + np.exp(2 * log_std)
        elbo = (log_std + (1 - second_moments) / 2).sum(axis=1)
        signs = np.random.default_rng(0).choice([-1, 1], (2, mean.shape[1]))
        signs[1] = signs[0] * (-1) ** np.arange(mean.shape[1])
        noise_samples = (*signs, *-signs)
        for noise in noise_samples:
            outputs = run_layers(self._decoder_weights, mean + np.exp(log_std) * noise)
            log_likelihoods = self._compute_log_likelihoods(rows, outputs.astype(np.float64))
            elbo += log_likelihoods.sum(axis=1) / len(noise_samples)
        return elbo

    def _compute_log_likelihoods(self, rows: Floats, outputs: Doubles) -> Doubles:
        """Return log p(x|z) of each entry, given the decoder's logits or means."""
        if self.likelihood_ == "bernoulli":
            return rows * outputs - np.maximum(outputs, 0) - np.log1p(np.exp(-np.abs(outputs)))
        log_likelihoods = -np.square((rows - outputs) / np.exp(self._log_noise_std)) / 2
        log_stds = self._log_noise_std + np.log(self._input_scale.astype(np.float64))
        log_likelihoods -= log_stds + np.log(2 * np.pi) / 2
        return log_likelihoods


def _sample_rows(matrix: Matrix) -> Matrix:
    return matrix[:: 1 + matrix.shape[0] // _SAMPLE_ROWS]
