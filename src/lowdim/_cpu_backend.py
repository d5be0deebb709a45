"""The CPU's implementation of the `Backend` protocol.

`_cpu_backend.pyi` lists the stages. Each is imported on first use, so PCA does not load the layout.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("lowdim", __file__)
