"""The lazy array that the 4-bit schemes share: weight = (table[code] - zero) * scale + bias."""

from collections.abc import Iterator, Sequence

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, relative_to, split_by_size
from float_array.errors import ShapeError
from float_array.kernels.casts import cast_block
from float_array.kernels.copy import in_c_order, write_out
from float_array.kernels.native.bindings import Nibbles
from float_array.kernels.nibbles import decode_nibbles
from float_array.sources.base import ReadGenerator, Source, run_reader

# The values of the 4-bit float format E2M1, which MXFP4 and NVFP4 use.
E2M1 = tuple(sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))

_SINGLE = np.dtype(np.float32)


def decode_four_bit(
    name: str,
    packed: BaseFloatArray,
    shape: Shape,
    dtype: DType,
    *,
    table: Sequence[float] | NDArray,
    group_size: int,
    scales: BaseFloatArray,
    zeros: BaseFloatArray | None = None,
    biases: BaseFloatArray | None = None,
    high_first: bool = False,
) -> BaseFloatArray:
    """Return the weight `name` as a lazy array of `shape` and `dtype`, computed in float32.

    `packed` has any dtype. Its little-endian bytes hold two codes each along the last axis, with
    the first code in the low four bits unless `high_first`. Each row is padded to a whole element.
    `table` has the value of each of the 16 codes. `scales`, `zeros` and `biases` have one number
    for every `group_size` codes of a row, and the last group of a row may be smaller.

    Raises ShapeError if the shapes do not fit together.
    """
    grids = {"scales": scales, "zeros": zeros, "biases": biases}
    sources = {kind: x._fa_source for kind, x in grids.items() if x is not None}
    checks = [("codes", packed.shape, 2 * packed.dtype.itemsize)]
    for kind, found, step in checks + [(kind, x.shape, group_size) for kind, x in sources.items()]:
        if found != (expected := (*shape[:-1], -(-shape[-1] // step))):
            raise ShapeError(
                f"The {kind} of {quoted(name)} have shape {found}, but a weight of shape {shape} "
                f"needs {expected}. Check that the config and the tensors belong to the same model."
            )
    entries = np.array(table, _SINGLE).reshape(16)
    codes = packed._fa_source
    return wrap(FourBit(name, codes, shape, dtype, entries, group_size, sources, high_first))


class FourBit(Source):
    """A lazy source that decodes 4-bit codes. `decode_four_bit` explains and checks its inputs."""

    def __init__(
        self,
        name: str,
        packed: Source,
        shape: Shape,
        dtype: DType,
        table: NDArray,
        group_size: int,
        grids: dict[str, Source],
        high_first: bool,
    ) -> None:
        super().__init__(shape, dtype, [packed, *grids.values()])
        self._name, self._packed, self._table = name, packed, table
        self._group_size, self._grids, self._high_first = group_size, grids, high_first

    def _stored_regions(self, region: Region) -> tuple[int, Region, Region]:
        """Return the first column to decode for `region`, and the regions of codes and scales."""
        count, size, stop = 2 * self._packed.dtype.itemsize, self._group_size, region[-1].stop
        start = region[-1].start // count * count
        codes, groups = [(*region[:-1], slice(start // n, -(-stop // n))) for n in (count, size)]
        return start, codes, groups

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        _, codes, groups = self._stored_regions(region)
        return ((x, codes if x is self._packed else groups) for x in self.hints.remote_inputs)

    def read_into(self, region: Region, out: NDArray) -> None:
        for block in split_by_size(region, self.hints.block_size):
            run_reader(self.read(block, out[relative_to(block, region)]))

    def read(self, region: Region, out: NDArray | None = None) -> ReadGenerator:
        start, codes, groups = self._stored_regions(region)
        columns, extra = region[-1].stop - start, region[-1].start - start
        packed = in_c_order((yield self._packed, codes)).view(np.uint8)[..., : -(-columns // 2)]
        grids = {}
        for kind, source in self._grids.items():
            grids[kind] = cast_block((yield source, groups), _SINGLE)
        size = self._group_size
        block = Nibbles(
            *(packed, columns, self._table, size),
            *(grids["scales"], grids.get("zeros"), grids.get("biases")),
            high_first=self._high_first,
            skip=start % size,
        )
        if extra:
            return write_out(decode_nibbles(block, self.dtype, self._name)[..., extra:], out)
        return decode_nibbles(block, self.dtype, self._name, out)
