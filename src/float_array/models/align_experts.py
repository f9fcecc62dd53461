"""Converts the experts of a mixture-of-experts layer between separate matrices and fused tensors.

A fused tensor has the shape (experts, out, in), or its last two axes are swapped. `hf/families.py`
says which separate matrices belong to which fused tensor.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import concatenate
from float_array.base.dtypes import Shape
from float_array.errors import DTypeError, ShapeError
from float_array.hf.families import DOWN, GATE_UP, Family
from float_array.weights.ties import NamedArrays

SEPARATE = re.compile(r"((?:.*\.)?experts)\.(0|[1-9]\d{0,8})\.(\w+)\.weight")
FUSED = re.compile(r"((?:.*\.)?experts)\.(\w+)")

UNKNOWN_FAMILY = (
    "Only a known model_type says how experts are fused, so give the weights the config.json of "
    "their model"
)

Shapes = Mapping[str, Shape]


class Separate(NamedTuple):
    """The separate matrices that correspond to one fused tensor.

    Attributes:
        module: The name of the module that contains the experts.
        projections: The projections of each expert, in the order in which they are fused.
        names: The name of each matrix that is present, by its expert and projection.
    """

    module: str
    projections: tuple[str, ...]
    names: dict[tuple[int, str], str]

    def fused_shape(self, shapes: Shapes) -> Shape:
        """Return (experts, out, in). Raise ShapeError if a matrix is missing or does not fit."""
        count = max(self.names)[0] + 1
        first = next(iter(self.names.values()))
        for key in ((i, projection) for i in range(count) for projection in self.projections):
            if (name := self.names.get(key)) is None:
                raise ShapeError(
                    f"{quoted(f'{self.module}.{key[0]}.{key[1]}.weight')} is missing, so the "
                    "experts of that layer cannot be fused or separated. Include all of them."
                )
            if shapes[name] != shapes[first]:
                raise ShapeError(
                    f"{quoted(name)} has shape {shapes[name]} and {quoted(first)} has "
                    f"{shapes[first]}, but fused experts all have one shape. Check the model."
                )
        return count, len(self.projections) * shapes[first][0], shapes[first][1]

    def ordered(self) -> list[str]:
        """Return the matrices' names in the order of their rows in the fused tensor."""
        keys = sorted(self.names, key=lambda key: (key[0], self.projections.index(key[1])))
        return [self.names[key] for key in keys]

    def fuse(self, arrays: NamedArrays, transposed: bool = False) -> BaseFloatArray:
        """Return the lazy fused tensor that is made of this group's matrices in `arrays`."""
        parts = {name: arrays[name] for name in self.ordered()}
        shape = self.fused_shape({name: x.shape for name, x in parts.items()})
        if len(dtypes := {x.dtype.name: name for name, x in parts.items()}) > 1:
            raise DTypeError(
                f"{format_list(dtypes.values())} are {' and '.join(dtypes)}, so they cannot be "
                "fused into one tensor. Cast them to one dtype."
            )
        fused = concatenate(parts.values()).reshape(shape)
        return fused.swapaxes(1, 2) if transposed else fused

    def unfuse(self, fused: BaseFloatArray, transposed: bool = False) -> dict[str, BaseFloatArray]:
        """Return each of this group's matrices as a view of the tensor `fused`, by name."""
        fused = fused.swapaxes(1, 2) if transposed else fused
        rows = fused.shape[1] // len(self.projections)
        starts = {projection: i * rows for i, projection in enumerate(self.projections)}
        return {n: fused[i, starts[p] : starts[p] + rows] for (i, p), n in self.names.items()}


def _projections(family: Family | None) -> dict[str, tuple[str, ...]]:
    """Return the projections that each fused parameter of a family consists of."""
    if family is None or not family.projections:
        return {}
    return {GATE_UP: family.projections[:2], DOWN: family.projections[2:]}


def find_separate(shapes: Shapes, family: Family | None) -> dict[str, Separate]:
    """Group a model's separate expert matrices by the name that their fused tensor would have.

    A projection that `family` does not list is stacked alone, under the projection's own name.
    """
    known = {p: (name, parts) for name, parts in _projections(family).items() for p in parts}
    groups: dict[str, Separate] = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and (found := SEPARATE.fullmatch(name)):
            module, index, projection = found.groups()
            parameter, projections = known.get(projection, (projection, (projection,)))
            if (fused := f"{module}.{parameter}") not in shapes:
                group = groups.setdefault(fused, Separate(module, projections, {}))
                if projection in group.projections:
                    group.names[int(index), projection] = name
    return groups


def as_separate(name: str, shape: Shape, family: Family | None) -> Separate | None:
    """Return the separate matrices that the tensor `name` consists of, or None if it is unknown."""
    found = FUSED.fullmatch(name) if len(shape) == 3 else None
    if found is None or not (projections := _projections(family).get(found[2])):
        return None
    names = {(i, p): f"{found[1]}.{i}.{p}.weight" for i in range(shape[0]) for p in projections}
    return Separate(found[1], projections, names)


def is_input_first(name: str, shapes: Shapes, family: Family | None) -> bool | None:
    """Return whether the fused tensor `name` is (experts, in, out), or None if that is not known.

    The gate and up projections together have twice as many outputs as the down projection has
    inputs. So the two fused tensors of a layer show their layout, even if one of them is square.
    """
    if family is None:
        return None
    if family.axes != "either":
        return family.axes == "in, out"
    module = name.rpartition(".")[0]
    gate_up, down = (shapes.get(f"{module}.{parameter}", ()) for parameter in (GATE_UP, DOWN))
    if len(gate_up) != 3 or len(down) != 3:
        return None
    return {(2 * down[2], down[1]): False, (down[2], 2 * down[1]): True}.get(gate_up[1:])


def swapped(shape: Shape) -> Shape:
    """Return the shape of a fused tensor whose experts are each transposed."""
    return shape[:1] + shape[:0:-1]
