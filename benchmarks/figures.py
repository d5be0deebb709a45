"""Draw the figures in docs/images: `python -m benchmarks.figures [NAME ...]`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.decomposition import PCA

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.score import compute_shape_scores
from benchmarks.shapes import SHAPES

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
FASHION_CLASS_NAMES = "T-shirt Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Boot"


def draw_fashion() -> Figure:
    X, y, _ = load_dataset("fashion")
    figure = Figure((7.5, 4.5), layout="constrained")
    Z = lowdim.UMAP(random_state=0).fit_transform(X)
    lowdim.plot.embedding(Z, np.array(FASHION_CLASS_NAMES.split())[y], ax=figure.subplots())
    return figure


def draw_sweeps() -> Figure:
    X, y, _ = load_dataset("fashion")
    names = np.array(FASHION_CLASS_NAMES.split())[y[:20_000]]
    figure = Figure((12, 6), layout="constrained")
    settings = [("n_neighbors", k) for k in (3, 15, 50, 200)]
    settings += [("min_dist", d) for d in (0, 0.1, 0.4, 0.9)]
    for ax, (name, value) in zip(figure.subplots(2, 4).flat, settings, strict=True):
        Z = lowdim.UMAP(random_state=0, **{name: value}).fit_transform(X[:20_000])
        lowdim.plot.embedding(Z, names, ax=ax).get_legend().remove()
        ax.set_title(f"{name}={value}")
    return figure


def draw_gallery() -> Figure:
    """Draw every method on all of MNIST, with its default parameters."""
    X, y, _ = load_dataset("mnist")
    X = X / np.float32(255)
    methods = "PCA RandomProjection ColumnSelector LinearAutoencoder ClassicalMDS Isomap"
    methods += " SpectralEmbedding VAE TSNE UMAP ParametricUMAP"
    models = {name: getattr(lowdim, name)(n_components=2) for name in methods.split()}
    models["UMAP(densmap=True)"] = lowdim.UMAP(densmap=True)
    figure = Figure((12, 10.2), layout="constrained")
    for ax, (name, model) in zip(figure.subplots(3, 4).flat, models.items(), strict=True):
        legend = _draw_scored_embedding(name, X, _set_seed(model).fit_transform(X), y, ax)
    digits = [text.get_text() for text in legend.get_texts()]
    figure.legend(
        legend.legend_handles, digits, loc="outside lower center", ncols=10, frameon=False
    )
    return figure


def draw_shapes() -> Figure:
    """Draw each method on each shape, colored by the first true coordinate, above its scores."""
    methods = ("PCA", "Isomap", "SpectralEmbedding", "TSNE", "UMAP", "PaCMAP", "LocalMAP")
    figure = Figure((2.2 * len(SHAPES), 2.4 * len(methods)), layout="constrained")
    grid = figure.subplots(len(methods), len(SHAPES))
    for column, (shape_name, make_shape) in zip(grid.T, SHAPES.items(), strict=True):
        X, latent = make_shape(np.random.default_rng(0))
        column[0].set_title(shape_name)
        for ax, method in zip(column, methods, strict=True):
            Z = _set_seed(getattr(lowdim, method)(n_components=2)).fit_transform(
                X.astype(np.float32)
            )
            scores = compute_shape_scores(Z, latent)
            caption = (
                "outlier ratio {outlier_ratio:.2f}"
                if latent is None
                else "tears {tear_percent:.1f}%, latent {latent_correlation:.2f}"
            )
            ax.scatter(*Z.T, s=2, linewidths=0, c=None if latent is None else latent[:, 0])
            ax.set(xlabel=caption.format(**scores), xticks=[], yticks=[])
            ax.set_aspect("equal", adjustable="datalim")
    for ax, method in zip(grid[:, 0], methods, strict=True):
        ax.set_ylabel(method, family="monospace")
    return figure


def draw_sizes_and_gaps() -> Figure:
    """Draw three 10-dimensional clusters: the second is five times as wide, the third far away."""
    y = np.repeat(range(3), 600)
    X = np.random.default_rng(0).normal(size=(len(y), 10)) * np.array([1, 5, 1])[y, None]
    X[:, 0] += np.array([0, 40, 200])[y]
    models = {name: getattr(lowdim, name)(n_components=2) for name in ("PCA", "UMAP", "TSNE")}
    models["UMAP(densmap=True)"] = lowdim.UMAP(densmap=True)
    figure = Figure((12, 2.4), layout="constrained")
    for ax, (name, model) in zip(figure.subplots(1, 4), models.items(), strict=True):
        _draw_scored_embedding(name, X, _set_seed(model).fit_transform(X), y, ax)
        ax.spines[:].set(visible=True, color="0.8")
    return figure


def _set_seed(model: Any) -> Any:
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def _draw_scored_embedding(
    name: str, X: np.ndarray, Z: np.ndarray, y: np.ndarray, ax: Axes
) -> Legend:
    """Draw an embedding with a title and two scores. Remove its legend, and return that."""
    scores = lowdim.quality.assess(X, Z, random_state=0)
    legend = lowdim.plot.embedding(Z, y, ax=ax).get_legend()
    legend.remove()
    trust, distances = scores.trustworthiness.value, scores.distance_correlation.value
    ax.set_title(name, family="monospace")
    ax.set(xlabel=f"trustworthiness {trust:.2f}, distances {distances:.2f}", ylabel="")
    return legend


def draw_plots() -> Figure:
    plot, quality = lowdim.plot, lowdim.quality
    X, y = load_digits(return_X_y=True)
    roll = make_swiss_roll(2000, noise=0.2, random_state=0)[0]
    umap = lowdim.UMAP(random_state=0).fit(X)
    Z = umap.embedding_
    pairs = quality.distortion(X, Z, random_state=0)
    mds_models = [
        lowdim.Isomap(n_neighbors=10, n_components=5),
        lowdim.ClassicalMDS(n_components=5),
    ]
    trees = [lowdim.RPTree(10, rule="mean", random_state=0), lowdim.KDTree(10)]
    dimensions = [
        lowdim.geometry.intrinsic_dimension(roll, method, random_state=0)
        for method in ("mle", "covering")
    ]
    panels = {
        plot.embedding: [Z, y],
        plot.trust: [Z, quality.row_scores(X, Z, random_state=0)],
        plot.connectivity: [Z, umap.graph_],
        plot.thumbnails: [Z, X.reshape(-1, 8, 8)],
        plot.shepard: [pairs],
        plot.distortion_histogram: [pairs],
        plot.scree: [PCA(30, svd_solver="full").fit(X).explained_variance_ratio_],
        plot.tree_radii: [{type(tree).__name__: tree.fit(X).radius_by_level_ for tree in trees}],
        plot.residual_variance: [
            {type(model).__name__: model.fit(roll).residual_variance_ for model in mds_models}
        ],
        plot.dimension_curve: dimensions,
    }
    figure = Figure((13, 9.5), layout="constrained")
    rows = figure.subfigures(3)
    axes = [ax for row, count in zip(rows, (3, 3, 4), strict=True) for ax in row.subplots(1, count)]
    for ax, (draw, arguments) in zip(axes, panels.items(), strict=True):
        draw(*arguments, ax=ax).set_title(draw.__name__, family="monospace")
    return figure


def _compute_squared_ratios(
    model: lowdim.PCA | lowdim.RandomProjection, X: np.ndarray
) -> np.ndarray:
    return pdist(model.fit_transform(X), "sqeuclidean") / pdist(X, "sqeuclidean")


def draw_projections() -> Figure:
    rng = np.random.default_rng(0)
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    X = np.repeat(3 * rng.normal(size=(20, 2000)), 50, axis=0) + rng.normal(size=(1000, 2000))
    for model in (lowdim.PCA(100), lowdim.RandomProjection(100, random_state=0)):
        name, bins = type(model).__name__, np.linspace(0, 1.7, 86)
        left.hist(_compute_squared_ratios(model, X), bins, log=True, alpha=0.7, label=name)
    left.set(xlabel="Squared distance, after over before", ylabel="Pairs")
    left.set_title("20 clusters, from 2,000 dimensions to 100")
    angles, sizes = rng.uniform(0, 2 * np.pi, (2048, 1)), 2 ** np.arange(2, 12)
    curve = np.exp(8 * (np.cos(angles - np.linspace(0, 2 * np.pi, 300, endpoint=False)) - 1))
    for name, rows in {
        "Gaussian cloud": rng.normal(size=(2048, 300)),
        "Closed curve": curve,
    }.items():
        projectors = [lowdim.RandomProjection(100, random_state=seed) for seed in range(10)]
        max_distortions = [
            np.mean(
                [np.abs(_compute_squared_ratios(model, rows[:n]) - 1).max() for model in projectors]
            )
            for n in sizes
        ]
        right.semilogx(sizes, max_distortions, marker="o", label=name)
    right.set(xlabel="Rows", ylabel="Worst distortion, mean of 10 maps", ylim=(0, None))
    right.set_title("Gaussian maps from 300 dimensions to 100")
    for ax in (left, right):
        ax.legend(frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    for draw in (
        draw_fashion,
        draw_sweeps,
        draw_gallery,
        draw_shapes,
        draw_sizes_and_gaps,
        draw_plots,
        draw_projections,
    ):
        name = draw.__name__.removeprefix("draw_")
        if name in sys.argv or len(sys.argv) == 1:
            draw().savefig(IMAGE_DIRECTORY / f"{name}.png", dpi=100)
