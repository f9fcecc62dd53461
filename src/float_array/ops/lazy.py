"""When a result stays chunked."""

from collections.abc import Sequence
from math import prod

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.resident import ArrayView
from float_array.chunks.array import ChunkedFloatArray, known
from float_array.chunks.layout import DEFAULT_BUDGET
from float_array.chunks.source import Source
from float_array.kernels.dtypes import Shape

# A chunked result is computed anew by each reader. So a loop that fed it back would take quadratic
# time, and a stack of residual layers exponential. Past this depth, one that fits is computed.
_DEEPEST = 1000
PRODUCT_DEPTH = 500  # what a matrix product counts as


def is_chunked(array: BaseFloatArray) -> bool:
    return _root(array) is not None


def _root(array: BaseFloatArray) -> Source | None:
    """That of the chunked array which this is or stands for, if that is known without waiting."""
    if isinstance(array, ArrayView):
        return None
    if not isinstance(array, ChunkedFloatArray):
        array = known(array)
    return array._root if isinstance(array, ChunkedFloatArray) else None


def is_due(inputs: Sequence[BaseFloatArray], shape: Shape) -> bool:
    """Whether a result of `shape` should be computed now, rather than lengthen these recipes."""
    roots = [root for root in map(_root, inputs) if root is not None]
    return prod(shape) <= DEFAULT_BUDGET and any(root.depth >= _DEEPEST for root in roots)
