"""Converting arrays to torch tensors, and loading them into existing tensors."""
