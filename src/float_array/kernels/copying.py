"""Copies between layouts."""

import numpy as np

from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import tiles, whole

_SIDE = 256  # of the square that is transposed at a time


def copy_into(out: NDArray, values: NDArray) -> None:
    """`out[...] = values`, in tiles that fit the cache if the two differ in their fastest axis."""
    if values.ndim > 1 and values.size > 1 << 16 and abs(values.strides[-1]) > 8 * values.itemsize:
        pairs = zip(values.strides, values.shape, strict=True)
        fastest = int(np.argmin([abs(step) if size > 1 else np.inf for step, size in pairs]))
        if fastest != values.ndim - 1 and values.shape[-1] > _SIDE:
            _copy_crosswise(np.moveaxis(out, fastest, -2), np.moveaxis(values, fastest, -2))
            return
    out[...] = values


def _copy_crosswise(out: NDArray, values: NDArray) -> None:
    # Rows that lie a power of two apart evict one another, so a tile goes by way of padded ones.
    scratch = np.empty((_SIDE, _SIDE + 16), values.dtype).T
    tile = (*[1] * (values.ndim - 2), _SIDE, _SIDE)
    if values.shape[-2] < 32:  # too little work in a tile to pay for a second call
        for box in tiles(whole(values.shape), (*values.shape[:-1], 4 * _SIDE)):
            out[box] = values[box]
        return
    for box in tiles(whole(values.shape), tile):
        part = values[box]
        padded = scratch[: part.shape[-2], : part.shape[-1]]
        padded[...] = part
        out[box] = padded
