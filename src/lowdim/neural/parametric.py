"""Parametric UMAP (Sainburg, McInnes and Gentner 2021): an encoder trained on UMAP's loss.

Here the pipeline first computes an ordinary UMAP embedding, on which the encoder is pretrained by
regression. PyTorch is needed only for training and for a user's modules, so it is imported lazily.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metaestimators import available_if

from lowdim._core.arrays import Array, Doubles, Floats, Matrix, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.ownership import borrow_rows
from lowdim._core.schema import ArrayField, ChoiceField, InstanceField, NumberField
from lowdim._core.validation import check_number
from lowdim.manifold.umap.estimator import UMAP
from lowdim.manifold.umap.options import build_layout_options
from lowdim.metrics.invariance import CANONICAL_FORMS
from lowdim.metrics.metric import Invariance
from lowdim.metrics.registry import resolve_metric
from lowdim.neural.base import Network
from lowdim.neural.layers import initialize_uniform_layers, run_layers
from lowdim.neural.state import build_network_schema

if TYPE_CHECKING:
    import torch

# An alias is evaluated lazily, so scikit-learn can inspect the constructor without PyTorch.
type TorchModule = torch.nn.Module

_UMAP_PARAMETERS = (
    "n_neighbors",
    "n_components",
    "metric",
    "metric_kwds",
    "min_dist",
    "spread",
    "target_metric",
    "n_jobs",
    "verbose",
)


@define_estimator
class ParametricUMAP(Network):
    """An encoder trained on UMAP's graph and loss (Sainburg, McInnes and Gentner 2021).

    It embeds new rows without storing the training rows.

    Parameters
    ----------
    n_neighbors, n_components, metric, metric_kwds, min_dist, spread, target_metric
        As for `UMAP`.
    encoder : torch.nn.Module or None, default=None
        Maps a batch of standardized rows to `n_components` values. A copy is trained.
    decoder : bool or torch.nn.Module, default=False
        True, or a module, adds a decoder, and with it `inverse_transform`.
    reconstruction_weight : float, default=1.0
        The weight of the decoder's mean squared error, relative to the data's variance.
    hidden_layer_sizes : tuple of int, default=(256, 128, 128)
        Those of the default encoder; the default decoder's are the reverse.
    learning_rate : float, default=0.003
    patience : int or None, default=None
        Early stopping is off by default, since pretraining does not minimize the validation loss.
    max_epochs, batch_size, device, random_state, n_jobs, verbose
        As for `LinearAutoencoder`.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float32
        The encoder's output for the training rows.
    loss_curve_ : ndarray
    """

    _default_epochs = 30  # More than the autoencoders', since pretraining takes the first epochs.

    n_neighbors: int = 15
    n_components: int = 2
    _: KW_ONLY
    metric: MetricLike = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    min_dist: float = 0.1
    spread: float = 1.0
    target_metric: MetricLike | None = "auto"
    encoder: TorchModule | None = None
    decoder: TorchModule | bool = False
    reconstruction_weight: float = 1.0
    hidden_layer_sizes: Sequence[int] | int = (256, 128, 128)
    max_epochs: int | None = None
    batch_size: int = 256
    learning_rate: float = 0.003
    patience: int | None = None
    device: str = "cpu"
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    embedding_: Floats = field(init=False)
    _embedding_scale: float = field(init=False)
    _metric_invariance: Invariance | None = field(init=False)

    state_schema = build_network_schema(
        {
            "embedding_": ArrayField("n_samples n_components"),
            "embedding_scale": NumberField(exclude_minimum=True, attribute="_embedding_scale"),
            "metric_invariance": ChoiceField(
                tuple(CANONICAL_FORMS), attribute="_metric_invariance", allow_none=True
            ),
            "encoder_weights": InstanceField((list, dict), attribute="_encoder_weights"),
            "decoder_weights": InstanceField(
                (list, dict), attribute="_decoder_weights", allow_none=True
            ),
        }
    )

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Train on the rows of `X`, dense or sparse; `y` supervises the graph as in `UMAP`."""
        from lowdim.neural.losses import ParametricUmapLoss

        reconstruction_weight = check_number("reconstruction_weight", self.reconstruction_weight)
        if self.metric == "precomputed":
            raise ValueError("An encoder requires features, but metric='precomputed'.")
        with self._training_context(X) as (values, options, rng):
            row_count, column_count = values.shape
            metric = resolve_metric(self.metric, self.metric_kwds, values)
            self._metric_invariance = metric.invariance
            self._fit_standardization(values, rng)
            encoder = self._create_network("encoder", column_count, self.n_components, rng)
            decoder = None
            if self.decoder:
                decoder = self._create_network("decoder", self.n_components, column_count, rng)
            umap = self._fit_umap(values, y, rng)
            embedding = np.asarray(umap.embedding_ - umap.embedding_.mean(axis=0), np.float32)
            self._embedding_scale = float(embedding.std()) or 1.0
            model = ParametricUmapLoss(
                encoder,
                decoder,
                self._make_batch_reader(values),
                options.device,
                graph=umap.graph_,
                target_embedding=embedding,
                output_scale=self._embedding_scale,
                layout=build_layout_options(umap),
                reconstruction_weight=reconstruction_weight,
            )
            use_shards = not (callable(encoder) or callable(decoder))
            self._train(model, row_count, replace(options, use_shards=use_shards), rng)
            self.embedding_ = self._apply_in_blocks(values, self._encode)
        return self

    @available_if(lambda model: bool(model.decoder))
    def inverse_transform(self, X: MatrixLike) -> Doubles:
        """Return the decoder's reconstruction for each point of `X`."""
        return super().inverse_transform(X)

    def _read_rows(self, rows: Matrix) -> Array:
        """Remove what the metric is invariant to, such as a row's norm under "cosine"."""
        block, invariance = super()._read_rows(rows), self._metric_invariance
        return block if invariance is None else CANONICAL_FORMS[invariance](block)

    def _fit_umap(self, values: Matrix, y: ArrayLike | None, rng: np.random.Generator) -> UMAP:
        umap = UMAP(**{name: getattr(self, name) for name in _UMAP_PARAMETERS}, random_state=rng)
        with borrow_rows():
            umap.fit(values, y)
        if not umap.graph_.nnz:
            raise ValueError(f"The kNN graph of n_samples={values.shape[0]} rows has no edges.")
        return umap

    def _create_network(
        self,
        name: Literal["encoder", "decoder"],
        input_width: int,
        output_width: int,
        rng: np.random.Generator,
    ) -> list[Floats] | TorchModule:
        """Return the validated module in the parameter `name`, or else new built-in layers."""
        from lowdim.neural.losses import run_module

        if (module := getattr(self, name)) is None or module is True:
            widths = self._get_layer_widths(input_width, output_width, reverse=name == "decoder")
            return initialize_uniform_layers(widths, rng)
        try:
            shape = run_module(module, None, np.zeros((2, input_width), np.float32)).shape
        except (RuntimeError, AttributeError) as error:
            raise ValueError(
                f"{name} must be a PyTorch module for {input_width} columns: {error}"
            ) from None
        if shape != (2, output_width):
            raise ValueError(f"{name} must give {output_width} values for a row, not {shape[1:]}.")
        return module

    def _run_network(
        self,
        name: Literal["encoder", "decoder"],
        weights: list[Floats] | dict[str, Array],
        inputs: Floats,
    ) -> Floats:
        if isinstance(weights, list):
            return run_layers(weights, inputs)
        from lowdim.neural.losses import run_module

        return run_module(getattr(self, name), weights, inputs)

    def _encode(self, rows: Floats) -> Floats:
        codes = self._run_network("encoder", self._encoder_weights, rows)
        return codes * np.float32(self._embedding_scale)

    def _decode(self, codes: Floats) -> Floats:
        codes = codes / np.float32(self._embedding_scale)
        return self._run_network("decoder", self._decoder_weights, codes)
