"""Minibatch training with Adam, linear warmup, cosine decay and early stopping.

PyTorch's rounding depends on its thread count, so it is limited to one thread. Each batch is split
into shards of a fixed size, which run on lowdim's threads and whose gradients are summed in order.
Only this module and `losses` import PyTorch.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lowdim._core.arrays import Array, Floats
from lowdim._core.optional_imports import import_extra
from lowdim._core.progress import report_progress
from lowdim._core.threads import run_parallel_blocks

if TYPE_CHECKING:
    import torch as torch
else:
    torch = import_extra("torch", "torch")

type LossFunction = Callable[[Array, np.random.Generator, float], torch.Tensor]
"""`compute_loss(row_indices, rng, progress)` is the rows' mean loss; `progress` is from 0 to 1."""

# The rows of one gradient task. Smaller shards use more threads, but each pays PyTorch's overhead
# per operation. This gives two shards at the default batch_size. It changes seeded results.
SHARD_SIZE = 128
_VALIDATION_SHARD_SIZE = 4 * SHARD_SIZE  # Without gradients, a row needs less memory and time.
# More validation rows make early stopping less noisy, but are lost to training and cost time. With
# fewer than the minimum, 100 rows, the validation loss is too noisy to stop on.
_VALIDATION_FRACTION = 0.05
_MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 100, 2000
# Evaluations per fit, which are the unit of `patience`. More stop sooner, and each costs a pass.
_EVALUATION_COUNT = 40
# Warmup protects the first steps, whose Adam moments are unreliable, at the cost of slow progress.
_WARMUP_FRACTION = 0.05
# The default epochs are too few steps for a small matrix to converge. This bounds its fit time.
_MIN_STEP_COUNT = 1500
# A loss that grows by this factor, or starts above the limit, has diverged. Both are far above the
# fluctuations of a stable fit to standardized rows.
_MAX_LOSS_GROWTH, _MAX_INITIAL_LOSS = 1e6, 1e12

_torch_settings_lock = threading.RLock()


@dataclass(frozen=True)
class TrainingOptions:
    """`use_shards` must be False for a module that mixes rows or draws random numbers."""

    max_epochs: int | None
    default_epochs: int
    batch_size: int
    learning_rate: float
    patience: int | None
    device: torch.device
    use_shards: bool = True


def check_device(device: str) -> torch.device:
    """Return the PyTorch device of that name, or raise `ValueError` if it is unavailable."""
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"device={device!r} cannot be used: {cause}") from None


@contextmanager
def use_serial_torch(seed: int = 0) -> Iterator[None]:
    """Run PyTorch on one thread with `seed`, and then restore its thread count and RNG state."""
    with _torch_settings_lock, torch.random.fork_rng(devices=[]):
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_num_threads(previous_thread_count)


class Layers(torch.nn.Module):
    """The multilayer perceptron of `neural.layers` as a trainable module."""

    def __init__(self, layers: list[Floats]) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.tensor(layer) for layer in layers)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        layers = list(self.parameters())
        for index in range(0, len(layers), 2):
            rows = torch.addmm(layers[index + 1], rows.relu() if index else rows, layers[index])
        return rows


def train_module(
    module: torch.nn.Module,
    compute_loss: LossFunction,
    row_count: int,
    options: TrainingOptions,
    rng: np.random.Generator,
) -> list[float]:
    """Train `module`, and return its loss at up to `_EVALUATION_COUNT` evenly spaced steps.

    With a validation set, training stops after `patience` evaluations without improvement, and
    the best weights are restored. Without one, the loss is that of a sample of the training rows.
    """
    permutation = rng.permutation(row_count)
    validation_count = _count_validation_rows(row_count, options)
    training_rows = permutation[validation_count:]
    batch_count = -(-len(training_rows) // options.batch_size)
    epochs = options.max_epochs or max(options.default_epochs, -(-_MIN_STEP_COUNT // batch_count))
    step_count, seed = epochs * batch_count, int(rng.integers(2**62))
    # All evaluations together read about a quarter as many rows as the training does.
    sample_size = step_count * options.batch_size // (4 * _EVALUATION_COUNT)
    sample_size = min(max(sample_size, SHARD_SIZE), _MAX_VALIDATION_ROWS)
    evaluation_rows = permutation[: validation_count or sample_size]
    weights = [weight for weight in module.to(options.device).parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, betas=(0.9, 0.99), fused=True)
    shard_size = SHARD_SIZE if options.use_shards and options.device.type == "cpu" else row_count
    losses: list[float] = []
    best_state = None
    with use_serial_torch(seed):
        _initialize_autograd()
        for step in range(step_count):
            if step % batch_count == 0:
                batches = np.array_split(rng.permutation(training_rows), batch_count)
            batch, progress = batches[step % batch_count], step / step_count
            module.train()
            _set_gradients(weights, compute_loss, batch, shard_size, (seed, step), progress)
            warmup = min(1, (step + 1) / (_WARMUP_FRACTION * step_count))
            decay = (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = options.learning_rate * warmup * decay
            optimizer.step()
            report_progress(progress)
            if (
                step + 1
            ) * _EVALUATION_COUNT // step_count == step * _EVALUATION_COUNT // step_count:
                continue
            losses.append(_compute_validation_loss(module, compute_loss, evaluation_rows, seed))
            _raise_if_diverged(losses, options.learning_rate)
            if validation_count and losses[-1] == min(losses):
                best_state = {name: value.clone() for name, value in module.state_dict().items()}
            if validation_count and len(losses) - 1 - np.argmin(losses) >= (options.patience or 0):
                break
    if best_state is not None:
        module.load_state_dict(best_state)
    return losses


def _count_validation_rows(row_count: int, options: TrainingOptions) -> int:
    if options.patience is None or row_count < _MIN_VALIDATION_ROWS / _VALIDATION_FRACTION:
        return 0
    return min(int(_VALIDATION_FRACTION * row_count), _MAX_VALIDATION_ROWS)


def _raise_if_diverged(losses: list[float], learning_rate: float) -> None:
    initial_loss = abs(losses[0])
    if not (
        losses[-1] < _MAX_LOSS_GROWTH * (initial_loss + 1) and initial_loss < _MAX_INITIAL_LOSS
    ):
        raise ValueError(f"The loss diverged. Lower learning_rate={learning_rate}.")


def _initialize_autograd() -> None:
    """After a fork, PyTorch rebuilds its engine on first use, and crashes if two threads do."""
    with torch.enable_grad():
        torch.autograd.backward(torch.ones((), requires_grad=True).square())


def _set_gradients(
    weights: list[torch.nn.Parameter],
    compute_loss: LossFunction,
    row_indices: Array,
    shard_size: int,
    seed: tuple[int, int],
    progress: float,
) -> None:
    shards = np.array_split(row_indices, -(-len(row_indices) // shard_size))
    gradients: dict[int, tuple[torch.Tensor, ...]] = {}

    def differentiate_shard(index: int, _: int) -> None:
        torch.set_num_threads(1)  # The setting is thread-local.
        rng, fraction = np.random.default_rng([*seed, index]), len(shards[index]) / len(row_indices)
        with torch.enable_grad():
            loss = compute_loss(shards[index], rng, progress) * fraction
            gradients[index] = torch.autograd.grad(loss, weights, materialize_grads=True)

    run_parallel_blocks(len(shards), 1, differentiate_shard)
    for weight_index, weight in enumerate(weights):
        weight.grad = gradients[0][weight_index].contiguous()
        for shard_index in range(1, len(shards)):
            weight.grad.add_(gradients[shard_index][weight_index])


def _compute_validation_loss(
    module: torch.nn.Module, compute_loss: LossFunction, row_indices: Array, seed: int
) -> float:
    module.eval()
    shards = np.array_split(row_indices, -(-len(row_indices) // _VALIDATION_SHARD_SIZE))
    losses = np.empty(len(shards))

    def evaluate_shard(index: int, _: int) -> None:
        torch.set_num_threads(1)
        with torch.no_grad():
            rng = np.random.default_rng([seed, index])
            losses[index] = float(compute_loss(shards[index], rng, 1.0))

    run_parallel_blocks(len(shards), 1, evaluate_shard)
    return float(losses.mean())
