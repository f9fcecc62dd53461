"""The loop that turns 4-bit codes, packed two to a byte, into floating-point weights."""

import numpy as np

from float_array.base.dtypes import DType, NDArray
from float_array.kernels.casts import checked_cast
from float_array.kernels.native import bindings
from float_array.kernels.native.bindings import Nibbles


def decode_nibbles(block: Nibbles, dtype: DType, name: str, out: NDArray | None = None) -> NDArray:
    """Return the values of a block of the tensor `name`, computed in float32, as `dtype`.

    Raises RangeError if `dtype` cannot represent a value. If `out` is given, the result is written
    there and `out` is returned.
    """
    if (result := bindings.decode_nibbles(block, dtype, out)) is not None:
        return result
    return checked_cast(decode_nibbles_numpy(block), dtype, name, out)


def decode_nibbles_numpy(block: Nibbles) -> NDArray:
    """Return a block's values as float32. This is the NumPy fallback of `decode_nibbles`."""
    halves = np.divmod(np.arange(256), 16)
    pairs = block.table[np.stack(halves if block.high_first else halves[::-1], -1)]
    values: NDArray = pairs.view(np.uint64)[:, 0].take(block.packed, mode="wrap").view(np.float32)
    values = values[..., : block.columns]
    edges = np.arange(block.scales.shape[-1] + 1) * block.group_size - block.skip
    sizes = np.diff(edges.clip(0, block.columns))
    with np.errstate(all="ignore"):
        if block.zeros is not None:
            values -= block.zeros.repeat(sizes, -1)
        values *= block.scales.repeat(sizes, -1)
        if block.biases is not None:
            values += block.biases.repeat(sizes, -1)
    return values
