"""When a result stays chunked."""

from collections.abc import Sequence
from math import prod

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.dtypes import Shape
from float_array.arrays.resident import ArrayView
from float_array.chunks.array import ChunkedFloatArray
from float_array.chunks.layout import DEFAULT_BUDGET
from float_array.chunks.source import Source

# A chunked result is computed anew by each reader. So a loop that fed it back would take quadratic
# time, and a stack of residual layers exponential. Past this depth, one that fits is computed.
_DEEPEST = 1000
ELEMENTWISE_DEPTH = 1
PRODUCT_DEPTH = 400


def is_chunked(array: BaseFloatArray) -> bool:
    return _root(array) is not None


def _root(array: BaseFloatArray) -> Source | None:
    """That of the chunked array which this is or stands for, as far as is known without waiting."""
    if isinstance(array, ArrayView):
        return None
    if not isinstance(array, ChunkedFloatArray):
        cell = array._pending()
        if cell is None or (cell.done and cell.failure is None):
            array = array._concrete()
    return array._root if isinstance(array, ChunkedFloatArray) else None


def depth_after(arrays: Sequence[BaseFloatArray], step: int, shape: Shape) -> int | None:
    """The depth of a recipe that is one step beyond these, or None if it is time to compute."""
    depth: int = step + max(getattr(_root(array), "op_depth", 0) for array in arrays)
    return None if depth > _DEEPEST and prod(shape) <= DEFAULT_BUDGET else depth


def at_depth(array: ChunkedFloatArray, depth: int) -> BaseFloatArray:
    vars(array._root)["op_depth"] = depth
    return array
