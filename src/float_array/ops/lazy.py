"""When a result stays chunked."""

from collections.abc import Sequence
from math import prod

from float_array.kernels.dtypes import Shape
from float_array.kernels.regions import DEFAULT_BUDGET
from float_array.sources.source import Source

# A chunked result is computed anew by each reader. So a loop that fed it back would take quadratic
# time, and a stack of residual layers exponential. Past this depth, one that fits is computed.
_DEEPEST = 1000
PRODUCT_DEPTH = 500  # what a matrix product counts as


def is_chunked(source: Source) -> bool:
    """Whether it is, or stands for, a chunked array, if that is known without waiting."""
    form = source.form
    return form == "chunked" or (form == "pending" and source.settled().form == "chunked")


def is_due(inputs: Sequence[Source], shape: Shape) -> bool:
    """Whether a result of `shape` should be computed now, rather than lengthen these recipes."""
    return prod(shape) <= DEFAULT_BUDGET and any(x.settled().depth >= _DEEPEST for x in inputs)
