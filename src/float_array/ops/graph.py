"""What an array that requires a gradient remembers. Each points back at its inputs: no tape."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from float_array.arrays.base import BaseFloatArray
from float_array.kernels.dtypes import DType, Shape, is_floating

if TYPE_CHECKING:
    from float_array.ops.op import Op

_serials = itertools.count()


class Node(NamedTuple):
    """An array's place in the graph."""

    call: "Call"
    position: int  # among the call's results
    shape: Shape
    dtype: DType


class Call:
    """One call of an op, or one view, or the making of a variable."""

    __slots__ = (
        "attributes",
        "backward",
        "inputs",
        "keeps",
        "name",
        "outputs",
        "parents",
        "serial",
    )

    def __init__(
        self,
        name: str,
        backward: Callable[..., Any] | None,
        parents: Sequence[Node | None],
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        keeps: bool = False,
    ) -> None:
        self.serial = next(_serials)  # greater than those of all the calls that it depends on
        self.name, self.backward, self.attributes = name, backward, attributes
        self.parents, self.inputs = tuple(parents), tuple(inputs)
        self.keeps = keeps  # the values of its results
        self.outputs: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls,
        op: "Op",
        arrays: list[BaseFloatArray],
        snapshots: list[BaseFloatArray],
        attributes: dict[str, Any],
    ) -> "Call | None":
        """The record of a call, if any of its inputs requires a gradient."""
        parents = [array._node for array in arrays]
        needs = tuple([parent is not None for parent in parents])
        if not any(needs):
            return None
        saves = () if op.backward is None else op._saves(needs)
        inputs = [x._alias() if i in saves else _Unsaved.of(x) for i, x in enumerate(snapshots)]
        attributes = attributes | op._hints(parents)
        return cls(op.name, op.backward, parents, inputs, attributes, -1 in saves)

    def gave(self, results: Sequence[BaseFloatArray]) -> None:
        """Make these new handles its results. Integers and booleans have no gradient."""
        self.outputs = tuple([x._alias() if self.keeps else _Unsaved.of(x) for x in results])
        for position, result in enumerate(results):
            if is_floating(result.dtype) or result.dtype.kind == "c":
                result._node = Node(self, position, result.shape, result.dtype)


class _Unsaved(NamedTuple):
    """In place of an array whose values the gradient does not need."""

    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, array: BaseFloatArray) -> "_Unsaved":
        return cls(array.shape, array.dtype)
