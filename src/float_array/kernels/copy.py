"""Copies between arrays with different strides, including cache-friendly transposes."""

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import full_region, split_by_grid
from float_array.kernels.memory import address_of
from float_array.kernels.native.loader import compiled

_SIDE = 256  # the side of the square block that is transposed at a time

# For larger elements, fewer elements or a shorter side, NumPy is as fast as the loop in bits.c.
_ITEM_SIZES = (1, 2, 4)
_MIN_SIZE, _MIN_SIDE = 1 << 14, 8


def copy_into(out: NDArray, values: NDArray) -> None:
    """Do `out[...] = values`. If the copy is a transpose, work in blocks that fit the CPU cache."""
    if values.ndim > 1 and try_transpose_into(out, values):
        return
    if values.ndim > 1 and values.size > 1 << 16 and abs(values.strides[-1]) > 8 * values.itemsize:
        pairs = zip(values.strides, values.shape, strict=True)
        fastest = int(np.argmin([abs(step) if size > 1 else np.inf for step, size in pairs]))
        if fastest != values.ndim - 1 and values.shape[-1] > _SIDE:
            _transpose_numpy(np.moveaxis(out, fastest, -2), np.moveaxis(values, fastest, -2))
            return
    out[...] = values


def in_c_order(values: NDArray) -> NDArray:
    """Return `values` if it is C-contiguous, or else a C-contiguous copy."""
    if values.flags.c_contiguous:
        return np.asarray(values)  # turns a NumPy scalar into an array
    return write_out(values, np.empty(values.shape, values.dtype))


def write_out(result: NDArray, out: NDArray | None) -> NDArray:
    """Copy `result` into `out` and return `out`. If `out` is None, return `result`."""
    if out is None:
        return result
    copy_into(out, result)
    return out


def try_transpose_into(out: NDArray, values: NDArray) -> bool:
    """Do `out[...] = values` with the compiled transpose kernel, and return whether it was done.

    The kernel applies only to large arrays that are contiguous along different axes.
    """
    size = values.itemsize
    if values.size < _MIN_SIZE or size not in _ITEM_SIZES:
        return False
    if (out.shape, out.dtype) != (values.shape, values.dtype):
        return False
    in_axis, out_axis = _contiguous_axis(values), _contiguous_axis(out)
    if in_axis is None or out_axis is None or in_axis == out_axis or not (library := compiled()):
        return False
    rows, columns = out.shape[out_axis], out.shape[in_axis]
    if rows * columns < _MIN_SIZE or not out.flags.writeable or np.may_share_memory(out, values):
        return False
    values, out = (np.moveaxis(x, (out_axis, in_axis), (-2, -1)) for x in (values, out))
    for index in np.ndindex(out.shape[:-2]):
        source = address_of(values[index]), values.strides[-2]
        library.transpose(size, *source, address_of(out[index]), out.strides[-1], rows, columns)
    return True


def _contiguous_axis(x: NDArray) -> int | None:
    axes = (i for i, step in enumerate(x.strides) if step == x.itemsize and x.shape[i] >= _MIN_SIDE)
    return next(axes, None)


def _transpose_numpy(out: NDArray, values: NDArray) -> None:
    # Rows a power of two apart evict each other from the cache, so copy through padded rows.
    scratch = np.empty((_SIDE, _SIDE + 16), values.dtype).T
    block_shape = (*[1] * (values.ndim - 2), _SIDE, _SIDE)
    if values.shape[-2] < 32:  # the blocks are too small to be worth a second copy
        for region in split_by_grid(full_region(values.shape), (*values.shape[:-1], 4 * _SIDE)):
            out[region] = values[region]
        return
    for region in split_by_grid(full_region(values.shape), block_shape):
        part = values[region]
        padded = scratch[: part.shape[-2], : part.shape[-1]]
        padded[...] = part
        out[region] = padded
