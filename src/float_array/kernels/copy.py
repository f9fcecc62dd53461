"""Copies between layouts."""

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import full_region, split_by_grid
from float_array.kernels.native.loader import compiled, pointer

_SIDE = 256  # of the square that is transposed at a time

# NumPy is as quick as bits.c for larger elements, fewer of them, or a shorter side.
_SIZES = (1, 2, 4)
_FEW, _SHORT = 1 << 14, 8


def copy_into(out: NDArray, values: NDArray) -> None:
    """`out[...] = values`, in tiles that fit the cache if the two differ in their fastest axis."""
    if values.ndim > 1 and transposed_into(out, values):
        return
    if values.ndim > 1 and values.size > 1 << 16 and abs(values.strides[-1]) > 8 * values.itemsize:
        pairs = zip(values.strides, values.shape, strict=True)
        fastest = int(np.argmin([abs(step) if size > 1 else np.inf for step, size in pairs]))
        if fastest != values.ndim - 1 and values.shape[-1] > _SIDE:
            _copy_crosswise(np.moveaxis(out, fastest, -2), np.moveaxis(values, fastest, -2))
            return
    out[...] = values


def in_c_order(values: NDArray) -> NDArray:
    """A block itself if it lies that way, else a copy."""
    if values.flags.c_contiguous:
        return np.asarray(values)  # a scalar has flags too
    return write_out(values, np.empty(values.shape, values.dtype))


def write_out(result: NDArray, out: NDArray | None) -> NDArray:
    """`result`, or `out` with its values if that is given."""
    if out is None:
        return result
    copy_into(out, result)
    return out


def transposed_into(out: NDArray, values: NDArray) -> bool:
    """Do `out[...] = values` if it is a transpose that the compiled loop suits, and say if so."""
    size = values.itemsize
    if (
        values.size < _FEW
        or size not in _SIZES
        or (out.shape, out.dtype)
        != (
            values.shape,
            values.dtype,
        )
    ):
        return False
    down, across = _dense_axis(values), _dense_axis(out)
    if down is None or across is None or down == across or not (library := compiled()):
        return False
    rows, columns = out.shape[across], out.shape[down]
    if rows * columns < _FEW or not out.flags.writeable or np.may_share_memory(out, values):
        return False
    values, out = (np.moveaxis(x, (across, down), (-2, -1)) for x in (values, out))
    for index in np.ndindex(out.shape[:-2]):
        source = pointer(values[index]), values.strides[-2]
        library.transpose(size, *source, pointer(out[index]), out.strides[-1], rows, columns)
    return True


def _dense_axis(x: NDArray) -> int | None:
    axes = (i for i, step in enumerate(x.strides) if step == x.itemsize and x.shape[i] >= _SHORT)
    return next(axes, None)


def _copy_crosswise(out: NDArray, values: NDArray) -> None:
    # Rows that lie a power of two apart evict one another, so a tile goes by way of padded ones.
    scratch = np.empty((_SIDE, _SIDE + 16), values.dtype).T
    tile = (*[1] * (values.ndim - 2), _SIDE, _SIDE)
    if values.shape[-2] < 32:  # too little work in a tile to pay for a second call
        for box in split_by_grid(full_region(values.shape), (*values.shape[:-1], 4 * _SIDE)):
            out[box] = values[box]
        return
    for box in split_by_grid(full_region(values.shape), tile):
        part = values[box]
        padded = scratch[: part.shape[-2], : part.shape[-1]]
        padded[...] = part
        out[box] = padded
