"""What the tests of torch tensors share."""

import numpy as np
import torch

from tests.support import same_bits

DTYPES = [
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


def random_bits(dtype, shape=(16, 24), seed=0):
    """An ndarray in which any bit pattern may occur."""
    import ml_dtypes  # noqa: F401

    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(seed).integers(
        2 if dtype == "bool" else 256, size=count, dtype="u1"
    )
    return raw.view(dtype).reshape(shape)


def tensor_of(values):
    """A copy as a tensor, made without the library."""
    raw = torch.frombuffer(bytearray(values.tobytes()), dtype=torch.uint8).clone()
    return raw.view(getattr(torch, values.dtype.name)).reshape(values.shape)


def holds(tensor, values):
    """Assert that the tensor has the shape, dtype and bits of the ndarray."""
    values = np.asarray(values)
    assert (tuple(tensor.shape), str(tensor.dtype)) == (values.shape, f"torch.{values.dtype}")
    if values.size:
        flat = torch.empty(values.size, dtype=tensor.dtype)
        flat.view(values.shape).copy_(tensor.detach().cpu())
        same_bits(flat.view(torch.uint8).numpy(), np.frombuffer(values.tobytes(), np.uint8))


def address(x):
    return x.data_ptr() if isinstance(x, torch.Tensor) else np.asarray(x).ctypes.data
