"""The base class of the networks: input standardization, training and blockwise inference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from lowdim._core.arrays import Array, Doubles, Floats, Matrix, MatrixLike
from lowdim._core.estimator import Estimator, RandomStateLike
from lowdim._core.input_rows import estimate_copy_size, prepare_input_rows
from lowdim._core.limits import MAX_ITERATIONS
from lowdim._core.memory import require_memory
from lowdim._core.progress import track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.threads import compute_block_size, get_thread_count, run_parallel_blocks
from lowdim._core.validation import (
    check_integer,
    check_matrix,
    check_number,
    get_column_names,
    validate_input,
)
from lowdim.linear.blocks import read_dense_block
from lowdim.neural.layers import run_layers

if TYPE_CHECKING:
    from lowdim.neural.losses import Autoencoder
    from lowdim.neural.training import TrainingOptions

# Inputs are clipped, so that float32 activations and their squares stay finite. Both limits are far
# beyond any value that the training rows give, so only extreme outliers are distorted.
_MAX_STANDARDIZED_VALUE, _MAX_CODE_VALUE = 1e6, 1e12
# The size of an inference block. Larger blocks spend less time in Python; smaller ones keep the
# activations in cache and give more threads work.
_BLOCK_ENTRIES, _MAX_BLOCK_ROWS = 1 << 19, 2048
# The sample that gives the column statistics. A larger one is more accurate, but is held as a dense
# float64 array, of 64 MB at this size.
_SAMPLE_ENTRIES, _MIN_SAMPLE_ROWS = 1 << 23, 256
# A rarely nonzero column has a tiny standard deviation, which would inflate its values. Its scale
# is at least its half range over this, so they stay within 10 scales of the first row's.
_MAX_HALF_RANGE_RATIO = 5


class Network(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An encoder and an optional decoder, which operate on standardized rows."""

    n_components: int
    max_epochs: int | None
    batch_size: int
    learning_rate: float
    patience: int | None
    device: str
    random_state: RandomStateLike
    loss_curve_: Doubles
    _n_features_out: int
    _input_center: Array
    _input_scale: Array
    # A list of layers. `ParametricUMAP` also stores a user-defined module's state dict, or None.
    _encoder_weights: Any
    _decoder_weights: Any

    _default_epochs: ClassVar[int] = 15

    def transform(self, X: MatrixLike) -> Floats:
        """Return the latent code of each row of `X`, dense or sparse."""
        return self._apply_to_input(X, self._encode)

    def inverse_transform(self, X: MatrixLike) -> Doubles:
        """Return the decoder's reconstruction of each latent code in `X`."""
        self._require_fit("loss_curve_")
        codes = np.asarray(prepare_input_rows(check_matrix(X, "X")).values)
        if codes.shape[1] != self._n_features_out:
            raise ValueError(
                f"X has {codes.shape[1]} columns, but the model has "
                f"n_components={self._n_features_out}."
            )
        with self._execution_context():
            decoded = self._decode(
                np.clip(codes, -_MAX_CODE_VALUE, _MAX_CODE_VALUE).astype(np.float32)
            )
        rows: Array = decoded * self._input_scale
        rows += self._input_center
        return rows

    def _encode(self, rows: Floats) -> Floats:
        return run_layers(self._encoder_weights, rows)[:, : self._n_features_out]

    def _decode(self, codes: Floats) -> Floats:
        return run_layers(self._decoder_weights, codes)

    def _read_rows(self, rows: Matrix) -> Array:
        return read_dense_block(rows)

    def _standardize(self, rows: Matrix) -> Floats:
        with np.errstate(over="ignore"):
            values = (self._read_rows(rows) - self._input_center) / self._input_scale
        np.clip(values, -_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE, out=values)
        return values.astype(np.float32, copy=False)

    def _prepare_rows(self, matrix: Matrix) -> Matrix:
        return prepare_input_rows(matrix, column_names=get_column_names(self)).values

    def _apply_to_input(self, X: MatrixLike, function: Callable[[Floats], Array]) -> Array:
        self._require_fit("loss_curve_")
        matrix = validate_input(self, X, reset=False, sparse=True)
        with self._execution_context():
            return self._apply_in_blocks(self._prepare_rows(matrix), function)

    def _apply_in_blocks(self, matrix: Matrix, function: Callable[[Floats], Array]) -> Array:
        """Apply `function` to each block of standardized rows, and concatenate the results."""
        results: dict[int, Array] = {}

        def process_block(start: int, stop: int) -> None:
            results[start] = function(self._standardize(matrix[start:stop]))

        block_size = min(compute_block_size(matrix.shape[1], _BLOCK_ENTRIES), _MAX_BLOCK_ROWS)
        run_parallel_blocks(matrix.shape[0], block_size, process_block)
        return np.concatenate([results[start] for start in sorted(results)])

    @contextmanager
    def _training_context(
        self, X: MatrixLike
    ) -> Iterator[tuple[Matrix, TrainingOptions, np.random.Generator]]:
        """Open the fit transaction, and yield the validated rows, the options and a generator."""
        from lowdim.neural.training import TrainingOptions, check_device

        def check_optional(name: str, value: int | None, maximum: float = np.inf) -> int | None:
            return None if value is None else check_integer(name, value, 1, maximum)

        options = TrainingOptions(
            check_optional("max_epochs", self.max_epochs, MAX_ITERATIONS),
            self._default_epochs,
            check_integer("batch_size", self.batch_size, 1),
            check_number("learning_rate", self.learning_rate, 0, 1e20, exclude_minimum=True),
            check_optional("patience", self.patience),
            check_device(self.device),
        )
        with self._fit_transaction():
            self._n_features_out = check_integer("n_components", self.n_components, 1)
            matrix = validate_input(self, X, reset=True, sparse=True)
            self._require_training_memory(matrix, options.batch_size)
            rows = self._prepare_rows(matrix)
            yield rows, options, np.random.default_rng(draw_seed(self.random_state))

    def _require_training_memory(self, matrix: Matrix, batch_size: int) -> None:
        """Check the memory for a copy of the rows, the weights, a batch and the codes."""
        from lowdim.neural.training import SHARD_SIZE

        row_count, column_count = matrix.shape
        widths = self._get_layer_widths(column_count, 2 * self._n_features_out)
        weight_count = 2 * sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        batch_size = min(batch_size, row_count)
        # In float32: a weight, Adam's two moments, the best state, and a gradient for each shard.
        weight_bytes = 4 * weight_count * (6 + batch_size // SHARD_SIZE)
        batch_rows = min(row_count, max(batch_size, 2 * SHARD_SIZE * get_thread_count()))
        require_memory(
            estimate_copy_size(matrix, False)
            + weight_bytes
            + 32 * batch_rows * sum(widths)
            + 8 * row_count * self._n_features_out,
            f"A network with layer widths {widths[:-1]} and n_components={self._n_features_out}",
            "Use fewer columns, components or hidden units, or a smaller batch_size.",
        )

    def _make_batch_reader(self, matrix: Matrix) -> Callable[[Array], Floats]:
        """Return a function from row indices to standardized rows."""
        return lambda row_indices: self._standardize(matrix[row_indices])

    def _fit_standardization(
        self, matrix: Matrix, rng: np.random.Generator, *, per_column: bool = False
    ) -> None:
        """Estimate the column means from a sample, and one shared scale or one `per_column`."""
        row_count, column_count = matrix.shape
        sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ENTRIES // column_count)
        sample = self._read_rows(matrix[np.sort(rng.permutation(row_count)[:sample_size])])
        # Halving and normalizing keep the differences and their squares from overflowing.
        offsets = sample / np.float64(2) - sample[0] / np.float64(2)
        half_ranges = np.abs(offsets).max(axis=0)
        offsets /= np.where(half_ranges > 0, half_ranges, 1)
        center = sample[0] + 2 * (offsets.mean(axis=0) * half_ranges)
        stds = 2 * (offsets.std(axis=0) * half_ranges)
        max_std = stds.max() or 1.0
        rms_std = max_std * (np.sqrt(np.mean(np.square(stds / max_std))) or 1.0)
        scale = np.array(rms_std)
        if per_column:
            min_scales = half_ranges / _MAX_HALF_RANGE_RATIO
            scale = np.where(half_ranges > 0, np.maximum(stds, min_scales), rms_std)
        self._input_center = center.astype(matrix.dtype)
        self._input_scale = scale.astype(matrix.dtype)

    def _get_layer_widths(
        self, input_width: int, output_width: int, reverse: bool = False
    ) -> list[int]:
        """Return the widths of all layers. A decoder has the hidden layers in `reverse`."""
        sizes: Any = vars(self).get("hidden_layer_sizes", ())
        hidden_widths = [
            check_integer("hidden_layer_sizes", size, 1)
            for size in (sizes if np.iterable(sizes) else [sizes])
        ]
        return [input_width, *(hidden_widths[::-1] if reverse else hidden_widths), output_width]

    def _train(
        self, model: Autoencoder, row_count: int, options: TrainingOptions, rng: np.random.Generator
    ) -> None:
        from lowdim.neural.training import train_module

        with track_stage("Training"):
            losses = train_module(model, model.compute_loss, row_count, options, rng)
        self.loss_curve_ = np.array(losses)
        self._encoder_weights, self._decoder_weights = model.get_weights()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
