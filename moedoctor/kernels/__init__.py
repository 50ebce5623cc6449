"""Build moecore's library of kernels, and test it."""
