"""The PyTorch modules that hold each estimator's networks and compute its training loss."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Floats
from lowdim.layout.umap.objective import (
    LayoutOptions,
    compute_attraction_loss,
    compute_repulsion_loss,
)
from lowdim.neural.training import Layers, torch, use_serial_torch

type ReadBatch = Callable[[Array], Floats]
"""Maps row indices to the networks' input for those rows."""

type Network = list[Array] | torch.nn.Module | None
"""The weights of built-in layers, or a user's module."""

type Weights = list[Array] | dict[str, Array] | None
"""The trained weights of built-in layers, or the state of a user's module."""

# The input noise, as a fraction of an edge's difference vector. More generalizes better to new rows
# and fits the training rows worse. Beyond the row count it shrinks, since more data needs less.
_NOISE_FRACTION, _FULL_NOISE_ROWS = 0.7, 2000
# The fraction of the training over which the KL weight rises. Shorter risks posterior collapse,
# and longer leaves fewer steps for the true loss.
_KL_ANNEALING_FRACTION = 0.2
# The fraction of the training that regresses on the target embedding. The rest minimizes the
# cross entropy, whose noisy gradient refines the clusters but cannot rearrange them.
_REGRESSION_FRACTION = 0.9


class Autoencoder(torch.nn.Module):
    """An encoder and a decoder, with the mean squared reconstruction error as the loss."""

    def __init__(
        self, encoder: Network, decoder: Network, read_batch: ReadBatch, device: torch.device
    ) -> None:
        super().__init__()
        self.encoder, self.decoder = _make_module(encoder), _make_module(decoder)
        self._read_batch, self._device = read_batch, device

    def _make_tensor(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, np.float32)).to(self._device)

    def compute_loss(self, rows: Array, rng: np.random.Generator, progress: float) -> torch.Tensor:
        """Return the mean loss of `rows`, when the fraction `progress` of the training is done."""
        x = self._make_tensor(self._read_batch(rows))
        return (self.decoder(self.encoder(x)) - x).square().mean()

    def get_weights(self) -> tuple[Weights, Weights]:
        """Return the encoder's and the decoder's weights as NumPy arrays."""
        return _get_weights(self.encoder), _get_weights(self.decoder)


def _make_module(network: Network) -> Any:
    """Return a module that training may modify, or None for a missing decoder."""
    return Layers(network) if isinstance(network, list) else copy.deepcopy(network)


def _get_weights(module: torch.nn.Module | None) -> Weights:
    if module is None:
        return None
    state = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    return list(state.values()) if isinstance(module, Layers) else state


def run_module(module: torch.nn.Module, state: dict[str, Array] | None, rows: Floats) -> Floats:
    """Apply a user's `module` with a trained `state`, in float64 so that batches agree."""
    module = copy.deepcopy(module).cpu().eval()
    if state is not None:
        module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    with use_serial_torch(), torch.no_grad():
        return module.double()(torch.tensor(rows).double()).float().numpy()


class VariationalLoss(Autoencoder):
    """The negative evidence lower bound (ELBO), with KL annealing against posterior collapse."""

    def __init__(self, *args: Any, bernoulli: bool, beta: float) -> None:
        super().__init__(*args)
        self._is_bernoulli, self._beta = bernoulli, beta
        self.log_noise_std = torch.nn.Parameter(torch.tensor(-1.0))

    def compute_loss(self, rows: Array, rng: np.random.Generator, progress: float) -> torch.Tensor:
        x = self._make_tensor(self._read_batch(rows))
        mean, log_std = self.encoder(x).chunk(2, dim=1)
        std = log_std.clamp(-10, 3).exp()
        output = self.decoder(mean + std * self._make_tensor(rng.standard_normal(mean.shape)))
        if self._is_bernoulli:
            error = torch.nn.functional.binary_cross_entropy_with_logits(output, x, reduction="sum")
        else:
            log_noise = self.log_noise_std.clamp(min=-5)
            error = (output - x).square().sum() / (
                2 * (2 * log_noise).exp()
            ) + x.numel() * log_noise
        divergence = ((mean.square() + std.square() - 1) / 2 - std.log()).sum()
        kl_weight = self._beta * min(1, 0.05 + progress / _KL_ANNEALING_FRACTION)
        return (error + kl_weight * divergence) / len(rows)


class ParametricUmapLoss(Autoencoder):
    """UMAP's loss, over one sampled edge of each row and all pairs of rows in a shard.

    The encoder first regresses on `target_embedding`, an ordinary embedding under the same loss,
    whose clusters small gradient steps could not have arranged. The networks work with coordinates
    divided by `output_scale`.
    """

    def __init__(
        self,
        *args: Any,
        graph: csr_matrix,
        target_embedding: Floats,
        output_scale: float,
        layout: LayoutOptions,
        reconstruction_weight: float,
    ) -> None:
        super().__init__(*args)
        self._graph, self._targets, self._layout = graph, target_embedding / output_scale, layout
        self._reconstruction_weight = reconstruction_weight
        self._code_scale = output_scale / layout.length_scale  # To units for which a = 1.
        self._cumulative_weights = np.append(0, np.cumsum(graph.data, dtype=np.float64))
        self._degrees = np.diff(self._cumulative_weights[graph.indptr])

    def compute_loss(self, rows: Array, rng: np.random.Generator, progress: float) -> torch.Tensor:
        x = self._make_tensor(self._read_batch(rows))
        codes = self.encoder(x + self._draw_input_noise(len(rows), rng) if self.training else x)
        if progress < _REGRESSION_FRACTION:
            # A wide Cauchy loss finds the clusters; a narrow one assigns each ambiguous row to one.
            squared = (codes - self._make_tensor(self._targets[rows])).square().sum(dim=1)
            inverse_width = self._code_scale**2 * min(1, 0.05 + 2 * progress)
            loss = (inverse_width * squared).log1p().mean()
        else:
            loss = self._compute_cross_entropy(rows, codes * self._code_scale, rng)
        if self.decoder is not None:
            loss = loss + self._reconstruction_weight * (self.decoder(codes) - x).square().mean()
        return loss

    def _draw_neighbors(self, rows: Array, rng: np.random.Generator) -> Array:
        """Draw one neighbor of each row, with probability proportional to the edge's weight."""
        starts = self._cumulative_weights[self._graph.indptr[rows]]
        draws = starts + rng.random(len(rows)) * self._degrees[rows]
        edges = np.searchsorted(self._cumulative_weights, draws, side="right") - 1
        return self._graph.indices[np.minimum(edges, self._graph.nnz - 1)]

    def _draw_input_noise(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        """Return scaled differences along random edges, which resemble those of new rows."""
        row_count = len(self._targets)
        rows = rng.integers(row_count, size=count)
        differences = self._read_batch(self._draw_neighbors(rows, rng)) - self._read_batch(rows)
        fraction = _NOISE_FRACTION * min(1, (_FULL_NOISE_ROWS / row_count) ** 0.25)
        return self._make_tensor(fraction * differences)

    def _compute_cross_entropy(
        self, rows: Array, points: torch.Tensor, rng: np.random.Generator
    ) -> torch.Tensor:
        neighbor_rows = self._make_tensor(self._read_batch(self._draw_neighbors(rows, rng)))
        neighbors, b = self.encoder(neighbor_rows) * self._code_scale, self._layout.b
        squared = (points - neighbors).square().sum(dim=1)
        attraction = compute_attraction_loss(squared, b, torch.log1p)
        squared = (points[:, None] - points).square().sum(dim=2)
        pair_losses = compute_repulsion_loss(squared, b, torch.log1p)
        repulsion = (pair_losses.sum(dim=1) - pair_losses.diagonal()) / max(len(rows) - 1, 1)
        row_weights = self._make_tensor(self._degrees[rows] / self._degrees.mean())
        return (row_weights * (attraction + self._layout.repulsion_weight * repulsion)).mean()
