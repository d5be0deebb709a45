"""Fast, repeatable dimensionality reduction.

The names in `__init__.pyi` are imported on first use, so `import lowdim` does not load NumPy.
"""

import lazy_loader

__getattr__, __dir__, _lazy_names = lazy_loader.attach_stub(__name__, __file__)

# Some submodules need optional dependencies, so `from lowdim import *` omits them.
_UNEXPORTED = {"__version__", "bounds", "distributed", "geometry", "plot", "quality", "singlecell"}
__all__ = [name for name in _lazy_names if name not in _UNEXPORTED]
