"""Choose a CUDA toolkit and a host compiler, try them, and download them."""
