"""The lazy arrays that GPTQ, AWQ and MLX share: integer codes in 32-bit words, scaled by groups."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import DType, NDArray, Shape, is_floating
from float_array.base.regions import (
    Region,
    chunk_shape_of,
    full_region,
    region_shape,
    relative_to,
    split_by_grid,
)
from float_array.errors import DTypeError, FormatError
from float_array.kernels.casts import cast_block
from float_array.kernels.copy import copy_into, in_c_order
from float_array.kernels.integers import GroupScales, decode_integers
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source, run_reader
from float_array.sources.cached import cache_if_remote

# A file that stores a weight transposed is slow to read in a few rows of the weight at a time. So
# many rows are read at once, and are decoded a few columns at a time to stay in the CPU's cache.
_TRANSPOSED_BLOCK_SIZE = 6 << 20
_TRANSPOSED_COLUMNS = 1024
_REMOTE_COLUMNS = 256


class IntegerLayer(NamedTuple):
    """A layer of integer codes. The rows of each array are the rows of the weight."""

    name: str
    shape: Shape
    bits: int
    group_size: int
    words: BaseFloatArray  # each row is a stream of bits, with the first code in the lowest
    scales: BaseFloatArray  # one for each group of each row
    offsets: BaseFloatArray  # like `scales`: zero points, or biases if `adds` is true
    adds: bool = False  # weight = code * scale + bias, and not (code - zero point) * scale
    groups: BaseFloatArray | None = None  # the group of each column
    transposed_rows: int = 0  # if the file is transposed, how many rows to read at a time

    def decode(self, dtype: DType) -> BaseFloatArray:
        """Return the weight as a lazy array of `dtype`."""
        return wrap(_Decoded(self, dtype))


def of_kind(array: BaseFloatArray, name: str, kind: str) -> BaseFloatArray:
    """Return the tensor `name`, or raise DTypeError unless its dtype is of that `kind`."""
    dtype = array.dtype
    kinds = {
        "32-bit words": dtype.kind in "iu" and dtype.itemsize == 4,
        "integers": dtype.kind in "iu",
        "floating-point numbers": is_floating(dtype) and dtype.itemsize > 1,
    }
    if not (kinds.get(kind) or dtype.name == kind):
        raise DTypeError(
            f"{quoted(name)} holds {dtype}, but dequantizing its layer needs {kind}. "
            "Start from the files that the quantization tool wrote."
        )
    return array


def word_count(codes: int, bits: int) -> int:
    """Return how many 32-bit words store a row of `codes` codes.

    If codes continue from one word into the next, the row is padded to a multiple of 32 codes.
    """
    return -(-codes // 32) * bits if 32 % bits else -(-codes * bits // 32)


def _words_for(columns: slice, bits: int) -> tuple[int, slice]:
    """Return the words that store `columns`, after the column of the first code in those words."""
    first = columns.start // 32 * 32
    return first, slice(first * bits // 32, word_count(columns.stop, bits))


class UnpackedCodes(Source):
    """A lazy uint8 source of the first `columns` codes in each row of a tensor of 32-bit words.

    `unpack` turns a block of words into its codes.
    """

    def __init__(
        self, words: BaseFloatArray, bits: int, columns: int, unpack: Callable[[NDArray], NDArray]
    ) -> None:
        self._words, self._bits, self._unpack = words._fa_source, bits, unpack
        super().__init__((*words.shape[:-1], columns), np.dtype(np.uint8), [self._words])

    def read(self, region: Region) -> ReadGenerator:
        first, words = _words_for(region[-1], self._bits)
        codes = self._unpack((yield self._words, (*region[:-1], words)))
        return codes[..., region[-1].start - first : region[-1].stop - first]


class _Decoded(Source):
    """A lazy source of the weights that an `IntegerLayer` stands for."""

    def __init__(self, layer: IntegerLayer, dtype: DType) -> None:
        arrays = layer.words, layer.scales, layer.offsets, layer.groups
        inputs, rows = [x._fa_source for x in arrays if x is not None], layer.transposed_rows
        if rows:  # every block needs a part of each stored row of these
            inputs[1:] = map(cache_if_remote, inputs[1:])
        super().__init__(layer.shape, dtype, inputs)
        self._name, self._bits, self._size = layer.name, layer.bits, layer.group_size
        self._words, self._scales, self._offsets, *groups = inputs
        self._groups, self._adds = next(iter(groups), None), layer.adds
        self._step = _TRANSPOSED_COLUMNS if rows else 4 * BLOCK_SIZE
        chunks = (rows, 4 * self._step) if rows else None
        if rows and self._words.hints.is_remote:  # download whole stored rows, and each only once
            rows, self._step = chunks = max(1, layer.shape[0]), _REMOTE_COLUMNS
        self._rows = rows or chunk_shape_of(layer.shape, self._step)[-2]
        self.hints = self.hints._replace(
            preferred_size=_TRANSPOSED_BLOCK_SIZE if rows else self._step,
            preferred_chunks=chunks,
        )

    def read_into(self, region: Region, out: NDArray) -> None:
        run_reader(self.read(region, out))

    def read(self, region: Region, out: NDArray | None = None) -> ReadGenerator:
        out = np.empty(region_shape(region), self.dtype) if out is None else out
        ones = [1] * (len(region) - 2)
        for block in split_by_grid(region, (*ones, self._rows, self.shape[-1])):
            target = out[relative_to(block, region)]
            yield from self._decode_matrix(block, target[(0,) * len(ones)])
        return out

    def _decode_matrix(self, region: Region, out: NDArray) -> ReadGenerator:
        """Fill the matrix `out` with a region that has one index on all axes but the last two."""
        *rows, columns = region
        first, _ = _words_for(columns, self._bits)
        grid = yield from self._read_scales(rows, slice(first, columns.stop))
        for (part,) in split_by_grid((columns,), (self._step,)):
            start, stored = _words_for(part, self._bits)
            words = (yield self._words, (*rows, stored)).reshape(len(out), -1)
            groups = None if grid.groups is None else grid.groups[start - first :]
            scales = grid._replace(skip=grid.skip + start - first, groups=groups)
            target = out[:, part.start - columns.start : part.stop - columns.start]
            if start == part.start:
                decode_integers(words, self._bits, scales, target, self._name)
            else:
                wider = np.empty((len(out), part.stop - start), self.dtype)
                decode_integers(words, self._bits, scales, wider, self._name)
                copy_into(target, wider[:, part.start - start :])
        return out

    def _read_scales(
        self, rows: list[slice], columns: slice
    ) -> Generator[tuple[Source, Region], NDArray, GroupScales]:
        size, groups = self._size, None
        wanted = slice(columns.start // size, -(-columns.stop // size))
        if self._groups is not None:
            every = yield self._groups, full_region(self._groups.shape)
            groups = every[columns]
            low, high = int(groups.min()), int(groups.max())
            if low < 0 or high >= self._scales.shape[-1]:
                raise FormatError(
                    f"The g_idx of {quoted(self._name)} names a group that has no scale. "
                    "Download the model again."
                )
            # Some old releases have a g_idx of zeros, which their readers take to mean no order.
            in_order = np.arange(columns.start, columns.stop) // size
            if np.array_equal(groups, in_order) or not every.any():
                groups = None  # groups that are in order decode faster without the table
            else:
                wanted, groups = slice(low, high + 1), groups - low
        grids = []
        for source in self._scales, self._offsets:
            values = (yield source, (*rows, wanted)).reshape(-1, wanted.stop - wanted.start)
            work = np.dtype(np.float64 if values.itemsize > 4 else np.float32)
            grids.append(in_c_order(cast_block(values, work)))
        return GroupScales(grids[0], grids[1], self._adds, size, columns.start % size, groups)
