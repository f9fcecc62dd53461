"""What `asarray` calls for the foreign arrays that are read piece by piece."""

from typing import Any

from float_array._runtime.extras import require
from float_array.arrays.base import BaseFloatArray
from float_array.chunks.builders import chunked
from float_array.chunks.joining import concatenate


def from_gpu(tensor: Any) -> BaseFloatArray:
    """Borrows a detached CUDA tensor."""
    from float_array.frameworks.gpu import GpuTensor  # imports torch

    return GpuTensor(tensor)


def as_tensor(x: Any) -> Any:
    """The memory that another library has on a GPU, as a torch tensor."""
    return require("torch", "torch", f"A {type(x).__name__} on a GPU").from_dlpack(x)


def sliced(x: Any) -> BaseFloatArray:
    """Borrows an array that lies in a store, or is computed when it is sliced."""
    return chunked(x, frozen=False)


def joined(parts: list[BaseFloatArray]) -> BaseFloatArray:
    """The parts of one array, of which those that are not frozen are copied."""
    return concatenate(parts)
