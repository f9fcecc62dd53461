"""An elementwise function over ndarrays, in cache-sized blocks on all cores."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from float_array._runtime.parallel import parallel_for
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region, part_of, split_by_size
from float_array.kernels.memory import allocate
from float_array.ops.errstate import quietly
from float_array.ops.promotion import broadcast
from float_array.sources.base import BLOCK_SIZE
from float_array.sources.scan import split_for_threads


def in_blocks(
    fn: Callable[..., Any], dtypes: tuple[DType, ...], *values: NDArray, out: NDArray | None = None
) -> Any:
    """What `fn(*blocks, out=block)` writes, in arrays of `dtypes`. No input is expanded."""
    shapes = {x.shape for x in values}
    shape = shapes.pop() if len(shapes) == 1 else broadcast("An op", list(shapes))
    size = prod(shape)
    if size > BLOCK_SIZE and all(not x.ndim or _is_flipped(x, shape) for x in values):
        # Work in the order in which they lie.
        flipped = in_blocks(fn, dtypes, *[x.T for x in values], out=None if out is None else out.T)
        return flipped.T if len(dtypes) == 1 else tuple(x.T for x in flipped)
    empty = np.empty if size <= BLOCK_SIZE else allocate
    outs = [empty(shape, dtype) for dtype in dtypes] if out is None else [out]
    result = outs[0] if len(outs) == 1 else tuple(outs)
    if size <= BLOCK_SIZE:
        fn(*values, out=result)
        return result
    if all(not x.ndim or (x.shape == shape and x.flags.c_contiguous) for x in (*values, *outs)):
        values = tuple([x.reshape(-1) if x.ndim else x for x in values])
        outs, shape = [x.reshape(-1) for x in outs], (size,)

    def work(share: Region) -> None:
        for box in split_by_size(share, BLOCK_SIZE):
            parts = [x[part_of(box, x.shape)] if x.ndim else x for x in values]
            quietly(fn, *parts, out=outs[0][box] if len(outs) == 1 else tuple(x[box] for x in outs))

    parallel_for(work, split_for_threads(full_region(shape), outs[0].itemsize))
    return result


def _is_flipped(x: NDArray, shape: Shape) -> bool:
    return x.shape == shape and x.flags.fnc
