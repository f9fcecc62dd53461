"""Memory management, and the loops that compute on ndarrays. Nothing here does any I/O."""
