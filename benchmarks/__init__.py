"""Benchmarks of lowdim against peer libraries: `python -m benchmarks --help`."""
