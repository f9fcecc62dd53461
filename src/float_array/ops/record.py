"""A call's record in the graph of a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.grad_graph import Node, NonDifferentiable, OpCall, is_differentiable
from float_array.base.dtypes import DType, Shape
from float_array.sources.base import Source


class _Unsaved(NamedTuple):
    """In place of an array whose values the gradient does not need."""

    shape: Shape
    dtype: DType


def saved(source: Source, needed: bool) -> Any:
    """What a gradient rule gets for an input or a result."""
    return wrap(source) if needed else _Unsaved(source.shape, source.dtype)


def note_results(call: OpCall, results: Sequence[BaseFloatArray], keep: bool = False) -> None:
    """Make these new handles the call's results. Integers and booleans have no gradient."""
    call.outputs = tuple([saved(x._fa_source, keep) for x in results])
    cut = None
    if call.cuts and not any(call.parents):
        cut = call.cuts[0] if len(set(call.cuts)) == 1 else NonDifferentiable(call.cuts)
    for position, result in enumerate(results):
        if is_differentiable(result.dtype):
            result._fa_node = cut or Node(call, position, result.shape, result.dtype)
