"""Converting arrays to torch tensors, and loading them into existing tensors."""

from float_array.frameworks.torch.api import to_torch  # stored pickles name it here

__all__ = ["to_torch"]
