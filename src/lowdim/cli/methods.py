"""Build the estimators that `--method` names, with the parameters from the flags and `--set`."""

import ast
import difflib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import lowdim
from lowdim.cli.options import EstimatorOptions

if TYPE_CHECKING:
    from lowdim._core.arrays import Array, Matrix
    from lowdim._core.estimator import Estimator

    class EmbeddingEstimator(Estimator):
        """The interface of every class in `METHODS`, for the type checker."""

        def fit(self, X: Matrix, y: Array | None = None) -> Self: ...

        def fit_transform(self, X: Matrix, y: Array | None = None) -> Matrix: ...

        def transform(self, X: Matrix) -> Matrix: ...


_SHORT_NAMES = {
    "ClassicalMDS": "mds",
    "ColumnSelector": "columns",
    "LinearAutoencoder": "autoencoder",
    "ParametricUMAP": "parametric",
    "RandomProjection": "projection",
    "SpectralEmbedding": "spectral",
}
# These classes do not embed one matrix.
_EXCLUDED_CLASSES = {
    "AlignedUMAP",
    "GloVe",
    "KDTree",
    "NeighborIndex",
    "NeighborsTransformer",
    "RPTree",
    "Word2Vec",
    "WordVectors",
}
# Every other class that `lowdim` exports is a method. Only names are read, so nothing is imported.
METHODS = dict(
    sorted(
        (_SHORT_NAMES.get(name, name.lower()), name)
        for name in lowdim.__all__
        if name[0].isupper() and name not in _EXCLUDED_CLASSES
    )
)
_PARAMETER_FLAGS = ("n_components", "n_neighbors", "metric", "min_dist", "perplexity", "device")
_NAMED_CONSTANTS = {"true": True, "false": False, "none": None, "inf": float("inf")}


def resolve_method_name(name: str) -> str:
    """Return the key of `METHODS` for a method name or a class name, ignoring case and hyphens."""
    aliases = {class_name.lower(): method for method, class_name in METHODS.items()}
    aliases |= {method: method for method in METHODS}
    if (method := aliases.get(name.strip().lower().replace("-", ""))) is None:
        raise ValueError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
    return method


def build_estimators(
    methods: Sequence[str], options: EstimatorOptions, *, supervised: bool = False
) -> dict[str, EmbeddingEstimator]:
    """Return an estimator for each method. Each parameter is set on every one that has it."""
    models = {method: getattr(lowdim, METHODS[method])() for method in methods}
    valid_names = {name for model in models.values() for name in map_parameter_names(model)}
    parameters = get_requested_parameters(options, methods, valid_names)
    for name in parameters:
        if name.startswith("target_") and not supervised:
            raise ValueError(f"{name} applies only with `lowdim embed --supervised`.")
    if parameters.get("transform_mode") == "graph":
        raise ValueError("transform_mode=graph produces no embedding. Use lowdim.UMAP from Python.")
    if {"metric", "distance"} <= parameters.keys():
        raise ValueError("distance is set twice: --metric sets it too.")
    if "verbose" in parameters:
        raise ValueError("verbose has no effect: the command line always shows progress.")
    error_bound_names = parameters.keys() & {"eps", "delta"}
    if error_bound_names and parameters.get("n_components", "auto") != "auto":
        raise ValueError("eps and delta determine n_components, so it cannot also be set.")
    for model in models.values():
        model_names = map_parameter_names(model)
        values = {
            "n_components": "auto" if error_bound_names & model_names.keys() else 2
        } | parameters
        model.set_params(
            **{model_names[name]: values[name] for name in values if name in model_names}
        )
    return models


def map_parameter_names(model: Estimator) -> dict[str, str]:
    """Map each name that sets a parameter of `model` to that parameter. PaCMAP has an alias."""
    names = {name: name for name in model.get_params()}
    return names | {"metric": "distance"} if "distance" in names else names


def get_requested_parameters(
    options: EstimatorOptions, methods: Sequence[str], valid_names: Collection[str]
) -> dict[str, Any]:
    """Return the parameters that `options` sets, which must be among the `valid_names`.

    --seed and --n-jobs are exempt, since they also apply to the scores.
    """
    parameters = {
        name: value for name in _PARAMETER_FLAGS if (value := getattr(options, name)) is not None
    }
    common_values = {"random_state": options.seed, "n_jobs": options.n_jobs}
    common_parameters = {name: value for name, value in common_values.items() if value is not None}
    for name, value in map(_parse_setting, options.settings or ()):
        if name in parameters or name in common_parameters:
            raise ValueError(f"{name} is set twice.")
        parameters[name] = value
    for name in parameters:
        if name not in valid_names:
            raise make_unknown_parameter_error(name, methods, valid_names)
    return common_parameters | parameters


def list_setting_files(settings: Sequence[str] | None) -> list[Path]:
    """Return the files that the values of --set name, which no output may replace."""
    return [value for _, value in map(_split_setting, settings or ()) if isinstance(value, Path)]


def make_unknown_parameter_error(
    name: str, methods: Sequence[str], valid_names: Collection[str]
) -> ValueError:
    """Return the error for a parameter that no method has. It suggests the closest match."""
    if matches := difflib.get_close_matches(name, valid_names, 1, cutoff=0.75):
        hint = f"Did you mean {matches[0]}?"
    else:
        hint = f"Choose from {', '.join(sorted(valid_names))}."
    return ValueError(f"{name} is not a parameter of {' or '.join(methods)}. {hint}")


def _split_setting(setting: str) -> tuple[str, str | Path]:
    name, separator, value = map(str.strip, setting.partition("="))
    if not (name and separator and value):
        raise ValueError(f"--set takes NAME=VALUE, such as n_epochs=500, not {setting!r}.")
    return name.replace("-", "_"), Path(value) if value.lower().endswith(".npy") else value


def _parse_setting(setting: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is a .npy file, a Python literal, or else a string."""
    name, value = _split_setting(setting)
    if isinstance(value, Path):
        import numpy as np

        from lowdim.io.tables.errors import wrap_parse_errors

        with wrap_parse_errors(value, "NumPy data"):
            return name, np.load(value)
    try:
        return name, ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError:
        return name, _NAMED_CONSTANTS.get(value.lower(), value)
