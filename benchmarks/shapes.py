"""Data on known manifolds, which expose artifacts: structure in an embedding but not the data.

Mean scores miss outliers, tears and coils, since those affect few rows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import lowdim
from benchmarks.peer_functions import fit_embedding, make_fast_umap
from benchmarks.peer_worker import PeerMethod
from benchmarks.score import compute_shape_scores
from benchmarks.timing import RUN_COUNT, Method, Row


class Shape(NamedTuple):
    X: np.ndarray
    latent: np.ndarray | None = None
    """The rows' true coordinates on the shape, if it has two dimensions or fewer."""


def embed_randomly(
    points: np.ndarray, n_features: int, noise: float, rng: np.random.Generator
) -> np.ndarray:
    basis = np.linalg.qr(rng.normal(size=(n_features, points.shape[1])))[0]
    return points @ basis.T + noise * rng.normal(size=(len(points), n_features))


def make_swiss_roll(n_samples: int, rng: np.random.Generator) -> Shape:
    t, height = 1.5 * np.pi * (1 + 2 * rng.random(n_samples)), 21 * rng.random(n_samples)
    X = np.column_stack([t * np.cos(t), height, t * np.sin(t)])
    return Shape(X, np.column_stack([t**2 / 2, height]))


def make_toroidal_helix(n_samples: int, rng: np.random.Generator) -> Shape:
    """A closed curve that winds six times around a torus, as a periodic process does."""
    t = 2 * np.pi * rng.random(n_samples)
    radius = 2 + np.cos(6 * t)
    points = np.column_stack([radius * np.cos(t), radius * np.sin(t), np.sin(6 * t)])
    return Shape(embed_randomly(points, 20, 0.05, rng), np.column_stack([np.cos(t), np.sin(t)]))


def make_spot_images(n_samples: int, rng: np.random.Generator) -> Shape:
    """Images of a translated Gaussian spot: a flat 2-D manifold that PCA cannot recover."""
    centers, grid = rng.random((n_samples, 2)), np.linspace(-0.1, 1.1, 20)
    x_profile, y_profile = (np.exp(-(((grid - p[:, None]) / 0.1) ** 2)) for p in centers.T)
    return Shape((x_profile[:, :, None] * y_profile[:, None, :]).reshape(n_samples, -1), centers)


SHAPES: dict[str, Callable[[np.random.Generator], Shape]] = {
    "gaussian": lambda rng: Shape(rng.normal(size=(5000, 50))),
    "uniform": lambda rng: Shape(rng.random((10_000, 20))),
    "roll": lambda rng: make_swiss_roll(2000, rng),
    "large roll": lambda rng: make_swiss_roll(20_000, rng),
    "helix": lambda rng: make_toroidal_helix(4000, rng),
    "spot images": lambda rng: make_spot_images(5000, rng),
}


def evaluate_shape(method: Method, shape_name: str) -> dict[str, float]:
    """Return the worst of each score over `RUN_COUNT` samples of a shape."""
    runs = []
    for seed in range(RUN_COUNT):
        X, latent = SHAPES[shape_name](np.random.default_rng(seed))
        runs.append(compute_shape_scores(method(X.astype(np.float32)), latent))
    return {
        name: (min if name == "latent_correlation" else max)(run[name] for run in runs)
        for name in runs[0]
    }


def compare_on_shapes() -> Iterator[Row]:
    """Yield the scores of each method on each shape."""
    methods: dict[str, Method] = {
        "lowdim UMAP": partial(fit_embedding, partial(lowdim.UMAP, random_state=0)),
        "umap-fast": PeerMethod(fit_embedding, partial(make_fast_umap, "pynndescent")),
        "lowdim TSNE": partial(fit_embedding, partial(lowdim.TSNE, random_state=0)),
    }
    for shape_name in SHAPES:
        for index, (method_name, method) in enumerate(methods.items()):
            scores = evaluate_shape(method, shape_name)
            row = {"Shape": "" if index else shape_name, "Method": method_name}
            yield row | {name: f"{value:.2f}" for name, value in scores.items()}


TABLES = {"shapes": compare_on_shapes}
