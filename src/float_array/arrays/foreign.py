"""The arrays of other libraries: which way each one comes in."""

import sys
from typing import Any

import numpy as np

from float_array import _upward
from float_array.arrays import dlpack
from float_array.arrays.arrow import from_arrow
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import from_buffer
from float_array.arrays.jax_arrays import from_jax
from float_array.arrays.torch_tensors import from_torch
from float_array.errors import DTypeError

# DLPack's numbers for devices: the CPU with CUDA's and ROCm's pinned memory; CUDA and ROCm.
_HOSTS = (1, 3, 11)
_GPUS = (2, 10)


def is_from(x: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that is never imported just to ask."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def from_foreign(x: Any) -> BaseFloatArray:
    """Anything that is neither ours, nor NumPy's, nor a Python value. Raises DTypeError."""
    if is_from(x, "torch", "Tensor"):
        return from_torch(x)
    if is_from(x, "jax", "Array"):
        return from_jax(x)
    if type(x).__module__ == "pyarrow.lib" or is_from(x, "pyarrow", "Array"):
        return from_arrow(x)
    if hasattr(type(x), "todense"):
        raise DTypeError(
            f"A sparse {type(x).__name__} has no faithful form here. Pass x.todense()."
        )
    if hasattr(x, "__dlpack__"):
        return _from_dlpack(x)
    if (interface := getattr(x, "__array_interface__", None)) is not None:
        if interface.get("mask") is not None:  # NumPy would ignore it
            raise DTypeError(f"A masked {type(x).__name__} has no faithful form here. Fill it.")
    elif hasattr(x, "__array__") and hasattr(x, "chunks") and hasattr(x, "shape"):
        # Converting an array of h5py, zarr or Dask would read or compute it all.
        lazy: BaseFloatArray = _upward.frameworks().sliced(x)
        return lazy
    elif not (hasattr(x, "__array__") or hasattr(x, "__array_struct__")):
        return _from_bytes(x)
    return from_buffer(np.asanyarray(x))


def _from_dlpack(x: Any) -> BaseFloatArray:
    device = x.__dlpack_device__()[0] if hasattr(x, "__dlpack_device__") else dlpack.CPU[0]
    if device in _GPUS:
        return from_torch(_upward.frameworks().as_tensor(x))
    if device not in _HOSTS:
        raise DTypeError(
            f"The {type(x).__name__} is on a device of DLPack type {int(device)}. "
            "Copy it to the CPU first."
        )
    return from_buffer(dlpack.take(x))


def _from_bytes(x: Any) -> BaseFloatArray:
    if not type(x).__module__.startswith("_cffi_backend"):
        try:
            memoryview(x).release()
        except TypeError:
            way = (
                "its state_dict()" if hasattr(x, "state_dict") else "an array, a buffer or numbers"
            )
            raise DTypeError(f"{type(x).__name__} is not an array. Pass {way}.") from None
    return from_buffer(x)
