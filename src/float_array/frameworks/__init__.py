"""Converting arrays to torch tensors and JAX arrays, on the CPU or on a GPU."""
