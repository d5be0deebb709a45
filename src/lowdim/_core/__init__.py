"""SIMD, kernel compilation, threads, memory limits, seeds, validation and progress reporting."""
