"""Tensors and whatever else has DLPack: which way each one comes in."""

import sys
from typing import Any

import numpy as np

from float_array._runtime.imports import require_extra
from float_array.errors import DTypeError
from float_array.sources.base import Source
from float_array.sources.foreign import dlpack
from float_array.sources.foreign.arrow import from_arrow
from float_array.sources.foreign.buffers import from_buffer
from float_array.sources.foreign.jax_arrays import from_jax
from float_array.sources.foreign.protocol import is_float_array
from float_array.sources.foreign.torch_tensors import CpuTensor, require_plain

# DLPack's numbers for devices: the CPU with CUDA's and ROCm's pinned memory; CUDA and ROCm.
_HOSTS = (1, 3, 11)
_GPUS = (2, 10)


def is_from(x: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that is never imported just to ask."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def from_exporter(x: Any) -> Source:
    """Borrows. Raises DTypeError."""
    if is_from(x, "torch", "Tensor"):
        return _from_torch(x)
    if is_from(x, "jax", "Array"):
        return from_jax(x)
    if is_from_arrow(x):
        return from_arrow(x)
    if is_float_array(x):  # not through data(), which would drop a gradient of ours in silence
        return from_buffer(np.asarray(x))
    device = x.__dlpack_device__()[0] if hasattr(x, "__dlpack_device__") else dlpack.CPU[0]
    if device in _GPUS:
        torch = require_extra("torch", "torch", f"A {type(x).__name__} on a GPU")
        return _from_torch(torch.from_dlpack(x))
    if device not in _HOSTS:
        raise DTypeError(
            f"The {type(x).__name__} is on a device of DLPack type {int(device)}. "
            "Copy it to the CPU first."
        )
    return from_buffer(x if isinstance(x, np.ndarray) else dlpack.take(x))


def is_from_arrow(x: object) -> bool:
    return type(x).__module__ == "pyarrow.lib" or is_from(x, "pyarrow", "Array")


def _from_torch(tensor: Any) -> Source:
    """Copies a tensor that is misaligned, or whose sign torch has yet to apply."""
    require_plain(tensor)
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        from float_array.sources.cuda.tensor import GpuTensor  # imports torch

        return GpuTensor(tensor)
    source = CpuTensor(tensor)
    return source.copy(True) if tensor.data_ptr() % source.dtype.alignment else source
