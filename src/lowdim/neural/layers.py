"""A multilayer perceptron in NumPy: a list of alternating weights and biases, with ReLU between.

Inference uses these arrays, so a fitted model does not need PyTorch.
"""

from itertools import pairwise

import numpy as np

from lowdim._core.arrays import Array, Floats
from lowdim.linear.products import multiply_matrices

# Scales the initial weights of the output layer. Outputs near 0 keep the first losses and a VAE's
# log variance moderate; a much smaller factor would slow the gradient into the hidden layers.
_OUTPUT_WEIGHT_SCALE = 0.1


def initialize_random_layers(widths: list[int], rng: np.random.Generator) -> list[Floats]:
    """Return layers with He-normal weights and zero biases."""
    layers: list[Array] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)), np.zeros(fan_out)]
    layers[-2] *= _OUTPUT_WEIGHT_SCALE
    return [layer.astype(np.float32) for layer in layers]


def initialize_uniform_layers(widths: list[int], rng: np.random.Generator) -> list[Floats]:
    """Return layers with PyTorch's default initialization: uniform within 1 / sqrt(fan_in).

    They learn a smoother function than `initialize_random_layers`, which generalizes better.
    """
    return [
        (rng.uniform(-1, 1, shape) / fan_in**0.5).astype(np.float32)
        for fan_in, fan_out in pairwise(widths)
        for shape in ((fan_in, fan_out), fan_out)
    ]


def run_layers(layers: list[Floats], rows: Floats) -> Floats:
    """Compute the forward pass. Each row's output is independent of the other rows."""
    for index in range(0, len(layers), 2):
        activations = np.maximum(rows, 0) if index else rows
        rows = multiply_matrices(activations, layers[index]) + layers[index + 1]
    return rows
