"""The graph that `ops.grad` walks backwards.

There is no global tape. Each array that requires a gradient points to the call that produced it,
and each call points to the calls that produced its inputs.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from float_array.base.dtypes import DType, Shape, is_floating

_serial_numbers = itertools.count()


class Node(NamedTuple):
    """The identity of an array in the gradient graph: one result of one call."""

    call: "OpCall"
    position: int  # the array's index among the results of the call
    shape: Shape
    dtype: DType


class OpCall:
    """A step in the gradient graph: one op call, view or new variable, saved for `ops.grad`.

    `backward` is its gradient rule. `nodes` has the graph node of each input, or None for a
    constant. `parents` has, by input position, the nodes that a gradient can flow to. `barriers`
    has the nodes of inputs that came from a function without a gradient rule.
    """

    outputs: tuple[Any, ...] = ()

    def __init__(
        self,
        name: str,
        backward: Callable[..., Any] | None,
        nodes: Sequence["Node | NonDifferentiable | None"],
        inputs: Sequence[Any],
        attributes: dict[str, Any],
    ) -> None:
        self.serial = next(_serial_numbers)  # sorting by it gives a topological order
        self.name, self.backward, self.attributes = name, backward, attributes
        self.inputs = tuple(inputs)
        self.parents = tuple([node if isinstance(node, Node) else None for node in nodes])
        self.barriers = [node for node in nodes if isinstance(node, NonDifferentiable)]


class NonDifferentiable:
    """A barrier in the gradient graph: the node of a result whose function has no gradient rule.

    Such a result counts as a constant. But if `grad` is asked for a variable that feeds into the
    function, it raises an error, because a zero gradient would be wrong. For that error, `upstream`
    maps each call that feeds into the function to the function's name. The references are weak, so
    a loop that feeds such results back does not accumulate memory.
    """

    def __init__(self, nodes: Iterable["Node | NonDifferentiable"], name: str = "") -> None:
        self.upstream: WeakKeyDictionary[OpCall, str] = WeakKeyDictionary()
        stack: list[Node | NonDifferentiable | None] = list(nodes)
        visited = set()
        while stack:
            node = stack.pop()
            if isinstance(node, NonDifferentiable):
                self.upstream.update(node.upstream)
            elif node is not None and node.call not in visited:
                visited.add(node.call)
                self.upstream[node.call] = name
                stack += [*node.call.parents, *node.call.barriers]


def is_differentiable(dtype: DType) -> bool:
    return is_floating(dtype) or dtype.kind == "c"
