"""The VAE compared with a reference PyTorch loop, and ParametricUMAP compared with UMAP."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm
from sklearn.neighbors import KNeighborsClassifier

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.figures import IMAGE_DIRECTORY
from benchmarks.timing import Row, format_number, time_call

_TARGET_NEGATIVE_ELBO = (
    145  # The reference loop stops below this test loss, which `VAE()` also reaches.
)


def train_reference_vae(
    X_train: Any, hidden_sizes: tuple[int, ...], batch_size: int
) -> Iterator[Callable[[Any], float]]:
    """Train with Adam and a `DataLoader`. After each epoch, yield a negative ELBO function."""
    import torch
    from torch import nn

    def build_mlp(*layer_sizes: int) -> Any:
        blocks = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(layer_sizes)]
        return nn.Sequential(*[layer for block in blocks for layer in block][:-1])

    encoder, decoder = (
        build_mlp(X_train.shape[1], *hidden_sizes, 4),
        build_mlp(2, *hidden_sizes[::-1], X_train.shape[1]),
    )

    def compute_loss(x: Any) -> Any:
        mean, log_variance = encoder(x).chunk(2, dim=1)
        logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        reconstruction_loss = nn.functional.binary_cross_entropy_with_logits(
            logits, x, reduction="sum"
        )
        return (
            reconstruction_loss + (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        ) / len(x)

    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    batches = torch.utils.data.DataLoader(
        torch.from_numpy(X_train), batch_size=batch_size, shuffle=True
    )
    while True:
        for x in batches:
            optimizer.zero_grad()
            compute_loss(x).backward()
            optimizer.step()
        yield torch.no_grad()(lambda rows: float(compute_loss(torch.from_numpy(rows))))


def _time_reference_loop(X_train: Any, X_test: Any) -> tuple[float, float]:
    """Train 784-512-256-2 in batches of 100 until the target loss. Evaluation is not timed."""
    epochs, seconds, test_loss = train_reference_vae(X_train, (512, 256), 100), 0.0, np.inf
    while test_loss >= _TARGET_NEGATIVE_ELBO:
        elapsed_seconds, evaluate_loss = time_call(next, epochs)
        seconds, test_loss = seconds + elapsed_seconds, evaluate_loss(X_test)
    return seconds, test_loss


def _draw_vae_figure(model: Any, rows: Any) -> None:
    """Draw the docs' figure: the latent space, and images decoded from quantiles of the prior."""
    figure = Figure((10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    lowdim.plot.embedding(model.transform(rows), load_dataset("mnist")[1][-len(rows) :], ax=left)
    quantiles = norm.ppf(np.linspace(0.04, 0.96, 15))
    images = model.inverse_transform(
        np.stack(np.meshgrid(quantiles, -quantiles), axis=2).reshape(-1, 2)
    )
    right.imshow(np.block([list(row) for row in images.reshape(15, 15, 28, 28)]), cmap="gray_r")
    right.set_axis_off()
    figure.savefig(IMAGE_DIRECTORY / "vae.png", dpi=100)


def compare_networks() -> Iterator[Row]:
    X_train, X_test = np.split(load_dataset("mnist")[0] / 255, [60_000])
    lowdim.VAE(max_epochs=1).fit(X_train[:512])
    (seconds, model), (reference_seconds, test_loss) = (
        time_call(lowdim.VAE().fit, X_train),
        _time_reference_loop(X_train, X_test),
    )
    _draw_vae_figure(model, X_test)
    for name, elapsed_seconds, score in [
        ("`VAE`", seconds, -model.score(X_test)),
        ("Reference loop", reference_seconds, test_loss),
    ]:
        yield {
            "Data": "`mnist`",
            "Method": name,
            "Seconds": format_number(elapsed_seconds),
            "Negative ELBO": f"{score:.1f}",
        }
    X, y, _ = load_dataset("fashion")
    for model in (lowdim.ParametricUMAP(), lowdim.UMAP()):
        seconds, _ = time_call(model.fit, X[:60_000])
        classifier = KNeighborsClassifier(10).fit(model.embedding_, y[:60_000])
        accuracy = classifier.score(model.transform(X[60_000:]), y[60_000:])
        with tempfile.TemporaryDirectory() as directory:
            lowdim.save(model, path := Path(directory) / "model")
            yield {
                "Data": "`fashion`",
                "Method": f"`{type(model).__name__}`",
                "Seconds": format_number(seconds),
                "10-NN accuracy": f"{accuracy:.3f}",
                "Saved MB": format_number(path.stat().st_size / 1e6),
            }


TABLES = {"networks": compare_networks}
