"""`to_torch(out=)`: every check, and only then the writes."""

import warnings
from bisect import bisect_left
from collections.abc import Hashable
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from float_array._runtime.messages import format_list, prefix_errors, quoted
from float_array.arrays.base import BaseFloatArray, source_of
from float_array.base.regions import Region
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.frameworks.torch.plain_values import plan_assignments
from float_array.frameworks.torch.tensors import fill
from float_array.frameworks.trees import Leaf, as_tree
from float_array.kernels.memory import bytes_of
from float_array.sources.base import Source, wait_resolved
from float_array.sources.foreign.dtensors import is_dtensor, local_part
from float_array.sources.foreign.strides import may_overlap_itself
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    byte_range,
    place_of,
    require_plain,
)
from float_array.sources.materialize import snapshot
from float_array.sources.scan import all_blocks
from float_array.weights.ties import check_alike
from float_array.weights.tree import Flattened
from float_array.weights.treedef import simplified
from float_array.weights.weight_map import WeightMap

_REFUSAL = "The weights do not fit out=, so nothing was written"


def fill_out(tree: Any, out: Any) -> None:
    """Write the arrays and plain values of `tree` into `out`, by their dotted names."""
    given, wanted = Flattened(as_tree(tree), simplified), Flattened(out, simplified)
    arrays, tensors = WeightMap(given.arrays()), wanted.arrays()
    ties: dict[Hashable, list[str]] = {}
    boxes: dict[str, Region] = {}  # of the DTensors
    local = dict(tensors)
    for name, tensor in tensors.items():
        with prefix_errors(name):
            if is_dtensor(tensor):
                boxes[name], local[name] = local_part(tensor)
            _require_writable(local[name])
        ties.setdefault(_tie(name, tensor, local[name]), []).append(name)
    # A checkpoint may hold a tied weight under just one of its names.
    groups = [[name for name in names if name in arrays] or names for names in ties.values()]
    specs: Any = {n: Spec(tensors[n].shape, tensors[n].dtype) for names in groups for n in names}
    check_alike(specs, arrays, _REFUSAL)
    assignments, lost = plan_assignments(as_tree(tree), out)
    if lost:
        warnings.warn(
            f"out= has no place for the plain values {format_list(lost)}. Add "
            "those keys to it, or take "
            "them from the tree, which a map gives by to_nested().",
            stacklevel=3,
        )
    arrays.wait()
    groups = [names for names in groups if local[names[0]].numel()]
    for name in (name for names in groups for name in names if name in boxes):
        arrays[name] = arrays[name][(*boxes[name], ...)]
    for first, *others in groups:
        for other in others:
            if not _same_bits(arrays[first], arrays[other]):
                raise ShapeError(
                    f"{_REFUSAL}: {quoted(first)} and {quoted(other)} are tied there, but their "
                    "new values differ. Untie them, or drop one."
                )
    targets = {names[0]: local[names[0]].detach() for names in groups}
    written = _Ranges([byte_range(tensor) for tensor in targets.values()])
    leaves = [Leaf(name, _out_of_the_way(source_of(arrays[name]), written)) for name in targets]
    try:
        fill(zip(leaves, targets.values(), strict=True))
    finally:  # so that autograd refuses a backward pass through the old values
        for tensor in (*tensors.values(), *[local[name] for name in boxes]):
            torch.autograd.graph.increment_version(tensor)
    for assign in assignments:
        assign()


def _tie(name: str, tensor: Any, local: Any) -> Hashable:
    """Equal for tied tensors. A rank whose part of them is empty must see the tie too."""
    if local.numel():
        return place_of(local)
    return (local.untyped_storage()._cdata, tensor.shape) if tensor.numel() else name


def _require_writable(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        kind = type(tensor).__name__
        raise DTypeError(f"out= takes torch tensors, such as a module's state_dict(), not {kind}.")
    require_plain(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise DTypeError("out= cannot fill a conjugated or negated view. Pass a plain tensor.")
    if tensor.numel() and may_overlap_itself(tensor.shape, tensor.stride(), 1):
        raise ShapeError("out= cannot fill a tensor whose elements overlap, as after expand().")


def _same_bits(a: BaseFloatArray, b: BaseFloatArray) -> bool:
    left, right = source_of(a), source_of(b)
    return left.identity() == right.identity() or all_blocks(
        [left, right], lambda x, y: np.array_equal(bytes_of(x), bytes_of(y))
    )


class _Ranges:
    """Ranges of addresses."""

    def __init__(self, ranges: list[tuple[int, int]]) -> None:
        ranges = sorted(ranges)
        self._starts = [start for start, _ in ranges]
        self._reach = list(accumulate((stop for _, stop in ranges), max))

    def touch(self, start: int, stop: int) -> bool:
        before = bisect_left(self._starts, stop)
        return before > 0 and self._reach[before - 1] > start


def _out_of_the_way(source: Source, written: _Ranges) -> Source:
    """The source, or a snapshot if the writes might change it before it has been read."""
    if source.frozen or 0 in source.shape:
        return source
    if isinstance(source, TensorSource):
        safe = not written.touch(*byte_range(source.tensor))
    else:
        values = source.peek()
        safe = values is not None and not written.touch(*np.lib.array_utils.byte_bounds(values))
    return source if safe else wait_resolved(snapshot(source))
