"""What an array that requires a gradient remembers. Each points back at its inputs: no tape."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from float_array.base.dtypes import DType, Shape, is_floating

_serials = itertools.count()


class Node(NamedTuple):
    """An array's place in the graph."""

    call: "OpCall"
    position: int  # among the call's results
    shape: Shape
    dtype: DType


class OpCall:
    """One call of an op, or one view, or the making of a variable."""

    outputs: tuple[Any, ...] = ()

    def __init__(
        self,
        name: str,
        backward: Callable[..., Any] | None,
        places: Sequence["Node | NonDifferentiable | None"],
        inputs: Sequence[Any],
        attributes: dict[str, Any],
    ) -> None:
        self.serial = next(_serials)  # greater than those of all the calls that it depends on
        self.name, self.backward, self.attributes = name, backward, attributes
        self.inputs = tuple(inputs)
        self.parents = tuple([place if isinstance(place, Node) else None for place in places])
        self.cuts = [place for place in places if isinstance(place, NonDifferentiable)]


class NonDifferentiable:
    """In place of a node, for values that depend on a variable by a way that no gradient can go.

    They count as constants, unless `grad` is asked for what lies behind them: a zero would be
    wrong. It keeps nothing alive, so a loop that feeds such values back does not grow.
    """

    def __init__(self, places: Iterable["Node | NonDifferentiable"], name: str = "") -> None:
        self.behind: WeakKeyDictionary[OpCall, str] = WeakKeyDictionary()  # and what cut each off
        stack: list[Node | NonDifferentiable | None] = list(places)
        visited = set()
        while stack:
            place = stack.pop()
            if isinstance(place, NonDifferentiable):
                self.behind.update(place.behind)
            elif place is not None and place.call not in visited:
                visited.add(place.call)
                self.behind[place.call] = name
                stack += [*place.call.parents, *place.call.cuts]


def is_differentiable(dtype: DType) -> bool:
    return is_floating(dtype) or dtype.kind == "c"
