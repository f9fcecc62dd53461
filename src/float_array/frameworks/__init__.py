"""Hand-offs to torch and JAX, and transfers to and from a GPU."""
