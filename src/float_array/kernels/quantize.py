"""The arithmetic that quantizes a block of a matrix, in C if possible and otherwise in NumPy.

Each row is divided into groups of `width` values that share a scale. The last group of a row may
be shorter. The values are bfloat16 or float32.
"""

import numpy as np

from float_array.base.dtypes import NDArray, as_dtype
from float_array.kernels.casts import cast_block_numpy
from float_array.kernels.copy import in_c_order
from float_array.kernels.memory import address_of
from float_array.kernels.native.loader import compiled

FLOAT8 = 0  # as a number of `bits`, this stands for float8_e4m3fn codes
FLOAT8_MAX = 448.0


def group_maxima(values: NDArray, width: int) -> NDArray:
    """Return the largest magnitude of each group as float32, which is NaN if the group has one."""
    rows, columns = values.shape
    if (library := compiled()) is None:
        magnitudes = values.astype(np.float32).view(np.int32) & np.int32(0x7FFFFFFF)
        found: NDArray = np.maximum.reduceat(magnitudes, np.arange(0, columns, width), axis=1)
        return found.view(np.float32)
    values, out = in_c_order(values), np.empty((rows, -(-columns // width)), np.float32)
    library.group_maxima(address_of(values), values.itemsize, rows, columns, width, address_of(out))
    return out


def round_scaled(values: NDArray, width: int, scales: NDArray, bits: int, offset: int) -> NDArray:
    """Divide finite values by their groups' `scales`, and round each to the nearest code.

    The result has one uint8 for each value: a signed integer of `bits` bits plus `offset`, or the
    bits of a float8 if `bits` is `FLOAT8`. A value beyond the range of the codes is clipped.
    """
    rows, columns = values.shape
    scales = np.ascontiguousarray(scales, np.float32)
    if (library := compiled()) is not None:
        values, out = in_c_order(values), np.empty(values.shape, np.uint8)
        matrix = address_of(values), values.itemsize, rows, columns, width
        library.round_scaled(*matrix, address_of(scales), bits, offset, address_of(out))
        return out
    scaled = values.astype(np.float32, order="C")
    with np.errstate(over="ignore", under="ignore"):
        scaled /= scales if width >= columns else scales.repeat(width, axis=1)[:, :columns]
    if bits == FLOAT8:
        scaled.clip(-FLOAT8_MAX, FLOAT8_MAX, out=scaled)
        return cast_block_numpy(scaled, as_dtype("float8_e4m3fn")).view(np.uint8)
    half = 1 << bits - 1
    codes: NDArray = np.rint(scaled.clip(-half, half - 1, out=scaled), out=scaled).astype(np.int8)
    return codes.view(np.uint8) + np.uint8(offset)


def pack_words(codes: NDArray, bits: int) -> NDArray:
    """Pack each row of unsigned 4-bit or 8-bit codes into int32s, starting at the lowest bits."""
    if padding := -codes.shape[1] % (32 // bits):
        codes = np.pad(codes, ((0, 0), (0, padding)))
    if bits == 4:
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 4).astype(np.uint8)
    return codes.view("<i4")
