"""The backend for NVIDIA GPUs. Only `estimator` can be imported without CuPy."""
