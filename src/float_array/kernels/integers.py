"""Loops that dequantize integer codes of 2 to 8 bits, as GPTQ, AWQ and MLX store them.

A row of codes is a stream of bits in 32-bit words, with the first code in the lowest bits. Each
function uses native/integers.c if it is compiled, and NumPy otherwise, with the same results.
"""

import struct
from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import full_region, split_by_size
from float_array.kernels.casts import checked_cast
from float_array.kernels.copy import in_c_order
from float_array.kernels.memory import address_of
from float_array.kernels.native.bindings import _format
from float_array.kernels.native.loader import compiled

_BLOCK = struct.Struct("10n4P")  # matches `Block` in integers.c
_NUMPY_BLOCK_SIZE = 1 << 17
_AWQ_POSITIONS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of 8 columns is stored


class GroupScales(NamedTuple):
    """The scales of a matrix of codes, with one row for each row of codes."""

    scales: NDArray
    offsets: NDArray  # zero points, or biases if `adds` is true
    adds: bool  # weight = code * scale + bias, and not (code - zero point) * scale
    size: int  # the number of adjacent columns that share a scale
    skip: int = 0  # the columns of the first group that come before the first code
    groups: NDArray | None = None  # each column's group, if the groups are not in order

    def of_columns(self, start: int, stop: int) -> NDArray:
        """Return the group of each column from `start` to `stop`."""
        if self.groups is not None:
            return self.groups[start:stop]
        return np.arange(self.skip + start, self.skip + stop) // self.size


def unpack(words: NDArray, bits: int) -> NDArray:
    """Return the codes in the 32-bit `words` as uint8, unpacked along the last axis."""
    packed = in_c_order(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    else:  # eight codes fill `bits` bytes, and a code may continue in the next byte
        parts = [packed[..., i::bits].astype(np.uint16) for i in range(bits)]
        # The last code ends with the last byte, so the bits that follow that byte do not matter.
        pairs = [x | y << 8 for x, y in zip(parts, [*parts[1:], parts[0]], strict=True)]
        starts = (divmod(i * bits, 8) for i in range(8))
        fields = [(pairs[i] >> shift).astype(np.uint8) & (1 << bits) - 1 for i, shift in starts]
    return np.stack(fields, -1).reshape(*words.shape[:-1], -1)


def unpack_awq(words: NDArray) -> NDArray:
    """Return the 4-bit codes in AWQ's interleaved `words` as uint8, along the last axis."""
    codes = unpack(words, 4)
    return codes.reshape(-1, 8).take(_AWQ_POSITIONS, 1).reshape(codes.shape)


def repack_awq(words: NDArray) -> NDArray:
    """Repack AWQ's words, which each hold 8 columns of one row, to hold 8 rows of one column.

    That is how GPTQ packs its codes. The number of rows must be a multiple of 8.
    """
    words, (rows, width) = in_c_order(words), words.shape
    out = np.zeros((rows // 8, 8 * width), np.uint32)
    if library := compiled():
        library.repack_awq(address_of(words), address_of(out), len(out), width)
    else:
        for row in range(8):
            out |= unpack_awq(words[row::8]).astype(np.uint32) << 4 * row
    return out


def decode_integers(words: NDArray, bits: int, grid: GroupScales, out: NDArray, name: str) -> None:
    """Fill the matrix `out` with the weights whose codes are in the rows of `words`.

    The arithmetic is in float32, or in float64 if `out` is. Raises RangeError, which mentions the
    tensor `name`, if the dtype of `out` cannot represent a weight.
    """
    if not _decode_in_c(words, bits, grid, out):
        work = np.float64 if out.itemsize > 4 else np.float32
        groups = grid.of_columns(0, out.shape[1])
        step = max(_NUMPY_BLOCK_SIZE, out.shape[1])
        for rows, columns in split_by_size(full_region(out.shape), step):
            codes = unpack(words[rows], bits)[:, columns].astype(work)
            scales, offsets = grid.scales[rows].take(groups, 1), grid.offsets[rows].take(groups, 1)
            with np.errstate(all="ignore"):
                values = codes * scales + offsets if grid.adds else (codes - offsets) * scales
            checked_cast(values, out.dtype, name, out[rows])


def _decode_in_c(words: NDArray, bits: int, grid: GroupScales, out: NDArray) -> bool:
    """Run `decode_integers` in C. Return False if NumPy must do it, or must do it again."""
    (rows, columns), target = out.shape, _format(out.dtype)
    if not (target and out.itemsize <= 4 and out.strides[1] == out.itemsize):
        return False
    words, scales, offsets = map(in_c_order, (words, grid.scales, grid.offsets))
    if not (scales.dtype == offsets.dtype == np.float32 and (library := compiled())):
        return False
    groups = None if grid.groups is None else np.ascontiguousarray(grid.groups, np.uint32)
    last_group = (grid.skip + columns - 1) // grid.size if groups is None else groups.max()
    row_bytes = words.shape[1] * words.itemsize
    if (
        row_bytes < (-(-columns * bits // 8) if bits in (4, 8) else -(-columns // 8) * bits)
        or not len(words) == len(scales) == rows
        or scales.shape != offsets.shape
        or last_group >= scales.shape[1]
        or (groups is not None and len(groups) < columns)
    ):
        return False  # C would read past the end of a buffer
    block = _BLOCK.pack(
        *(bits, rows, columns, row_bytes, scales.shape[1], grid.size, grid.skip, grid.adds),
        *(out.itemsize, out.strides[0]),
        *[0 if x is None else address_of(x) for x in (words, scales, offsets, groups)],
    )
    return bool(library.decode_integers(block, _format(scales.dtype), target, address_of(out)))
