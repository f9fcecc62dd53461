"""The C kernels, and the code that compiles, loads and calls them."""
