"""`lowdim/__init__.pyi` registers each public name for imports, model files and `--method`."""

import lowdim
from lowdim._core.estimator import Estimator
from lowdim.cli.methods import METHODS


def test_star_import_exports_no_submodule():
    assert all(callable(getattr(lowdim, name)) for name in lowdim.__all__)


def test_every_method_is_an_estimator_that_embeds_a_matrix():
    for class_name in METHODS.values():
        model = getattr(lowdim, class_name)()
        assert isinstance(model, Estimator)
        assert "n_components" in model.get_params()
        assert hasattr(model, "fit_transform")


def test_every_estimator_has_at_most_one_base_class_below_the_root():
    """LocalMAP is the one exception. It extends PaCMAP to share its parameters and `fit`."""
    assert lowdim.LocalMAP.__bases__ == (lowdim.PaCMAP,)
    for name in sorted(set(lowdim.__all__) - {"LocalMAP"}):
        classes = getattr(getattr(lowdim, name), "__mro__", ())
        assert sum(cls.__module__.startswith("lowdim.") for cls in classes) <= 3, name
