"""Finds the true cause of a broken CUDA extension, and builds moecore's kernels. Never imports torch."""

__version__ = "0.1.0"
