"""The two ways to run the experts, with one interface: the CUDA kernels, and plain torch for any device."""
