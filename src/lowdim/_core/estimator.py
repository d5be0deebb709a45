"""The root class of the estimators: execution context, transactional fits and saved state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypedDict, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from lowdim._core.arrays import Array
from lowdim._core.memory import limit_memory
from lowdim._core.progress import show_progress, track_stage
from lowdim._core.schema import Schema, State
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_n_jobs

FORMAT_VERSION = 2

type RandomStateLike = int | np.random.RandomState | np.random.Generator | None
type MetricLike = str | Callable[..., Any]


class EstimatorState(TypedDict):
    """What a pickle or a model file stores for an estimator."""

    format_version: int
    parameters: dict[str, Any]
    fitted: State  # As `state_schema` declares it. Empty before a fit.
    extra_attributes: dict[str, Any]  # Set by the user, or by scikit-learn's `set_output`.


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def define_estimator[T](cls: type[T]) -> type[T]:
    """Generate a constructor that only stores the annotated parameters, as scikit-learn requires.

    A fitted attribute is annotated with `field(init=False)`.
    """
    return dataclass(cls, repr=False, eq=False, match_args=False)


class Estimator(BaseEstimator):
    """A scikit-learn estimator with `n_jobs`, `verbose` and optionally `max_memory`."""

    state_schema: ClassVar[Schema] = Schema({})

    n_jobs: int | None
    verbose: bool
    n_features_in_: int
    feature_names_in_: Array

    def _require_fit(self, attribute: str) -> None:
        """Raise `NotFittedError`. `check_is_fitted` alone takes as long as a small `transform`."""
        if attribute not in vars(self):
            check_is_fitted(self, attribute)

    def _select_device(
        self, stage_name: str | None, is_fit: bool
    ) -> AbstractContextManager[str | None]:
        """Activate the estimator's backend, and yield the label of the progress bar."""
        return nullcontext(stage_name)

    @contextmanager
    def _execution_context(
        self, stage_name: str | None = None, *, is_fit: bool = False
    ) -> Iterator[None]:
        """Apply `device`, `n_jobs`, `max_memory` and `verbose`. A `stage_name` adds progress."""
        with (
            self._select_device(stage_name, is_fit) as label,
            use_threads(check_n_jobs(self.n_jobs)),
            limit_memory(vars(self).get("max_memory")),
            show_progress(self.verbose),
            nullcontext() if label is None else track_stage(label),
        ):
            yield

    @contextmanager
    def _fit_transaction(self, stage_name: str | None = None) -> Iterator[None]:
        """Enter the execution context, and roll back all attributes on an error or interrupt."""
        snapshot = dict(vars(self))
        try:
            with self._execution_context(stage_name, is_fit=True):
                yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(snapshot)
            raise

    def __getstate__(self) -> EstimatorState:
        parameters = self.get_params(deep=False)
        declared = parameters.keys() | self.state_schema.attributes
        return {
            "format_version": FORMAT_VERSION,
            "parameters": parameters,
            "fitted": self.state_schema.dump(vars(self)),
            "extra_attributes": {
                name: value for name, value in vars(self).items() if name not in declared
            },
        }

    def __setstate__(self, state: EstimatorState) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            from lowdim.io.models.migrations import migrate_state

            state = migrate_state(type(self), state)
        self.__dict__.update(state["parameters"] | state["extra_attributes"])
        if state["fitted"]:
            with use_threads(vars(self).get("n_jobs")):  # A searcher hashes its training rows.
                self.__dict__.update(self.state_schema.load(state["fitted"]))


def open_execution_context(estimator: Estimator) -> AbstractContextManager[None]:
    """Apply the device, threads, memory limit and verbosity of `estimator` to external code."""
    return estimator._execution_context()


def open_fit_transaction(estimator: Estimator) -> AbstractContextManager[None]:
    """Make an external fit of `estimator`, such as a distributed one, transactional."""
    return estimator._fit_transaction()
