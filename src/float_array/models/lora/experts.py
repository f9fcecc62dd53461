"""Finds the fused experts and other bare parameters that a PEFT adapter was trained on.

An adapter with `target_parameters` records neither which parameter of a module each pair of factors
belongs to, nor whether their product is transposed. The shapes decide both wherever they can.
"""

from collections.abc import Iterator
from typing import NamedTuple

from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import Shape
from float_array.errors import FormatError, ShapeError
from float_array.hf.families import Family, family_of
from float_array.hf.key_mapping import match_names
from float_array.models.align_experts import (
    FUSED,
    SEPARATE,
    UNKNOWN_FAMILY,
    Separate,
    Shapes,
    as_separate,
    find_separate,
    is_input_first,
)
from float_array.models.lora.peft import Adapter
from float_array.weights.weight_map import WeightMap


class ExpertLayout:
    """Converts a base model's experts to the layout that an adapter was trained on, and back.

    Attributes:
        weights: The base model, with experts that are fused or separate as in the adapter.
    """

    def __init__(self, lora: Adapter, base: WeightMap) -> None:
        self.weights = self._base = base
        self._fused: dict[str, Separate] = {}
        self._separated: dict[str, tuple[Separate, bool]] = {}  # with whether it is transposed
        wanted = _possible_names(lora)
        family = family_of(base.description.read_config())
        shapes = {name: x.shape for name, x in base.items()}
        if any(map(FUSED.fullmatch, wanted)) and (groups := find_separate(shapes, family)):
            found = match_names(wanted, {**shapes, **groups}, family).names
            self._fused = {name: groups[name] for name in found.values() if name in groups}
        for name, shape in shapes.items() if any(map(SEPARATE.fullmatch, wanted)) else ():
            group = as_separate(name, shape, family)
            if group is None or (transposed := is_input_first(name, shapes, family)) is None:
                continue
            if shape[1 + transposed] % len(group.projections) == 0:
                self._separated[name] = group, transposed
        if self._fused or self._separated:
            parts = {name for group in self._fused.values() for name in group.names.values()}
            replaced = parts | {*self._separated}
            self.weights = base._derive((n, x) for n, x in base.items() if n not in replaced)
            self.weights.update({name: group.fuse(base) for name, group in self._fused.items()})
            for name, (group, transposed) in self._separated.items():
                self.weights.update(group.unfuse(base[name], transposed))

    def restore(self, merged: WeightMap) -> WeightMap:
        """Return the model `merged` with its experts in the layout of the base model."""
        if self.weights is self._base:
            return merged
        arrays, adapted = dict(merged), set(merged.description.adapted)
        # A new task head puts the other tensors under a prefix.
        first = next(iter(self._fused or next(iter(self._separated.values()))[0].names.values()))
        moved = first if first in merged else next(x for x in merged if x.endswith(first))
        prefix = moved.removesuffix(first)
        for name, group in self._fused.items():
            parts = {prefix + n: x for n, x in group.unfuse(arrays.pop(prefix + name)).items()}
            arrays |= parts
            adapted.discard(prefix + name)
            adapted.update(parts)
        for name, (group, transposed) in self._separated.items():
            parts = {part: arrays.pop(prefix + part) for part in group.names.values()}
            is_changed = any(x is not self.weights[part] for part, x in parts.items())
            arrays[prefix + name] = (
                group.fuse(parts, transposed) if is_changed else self._base[name]
            )
            adapted.difference_update(prefix + part for part in parts)
            adapted.update([prefix + name] * is_changed)
        order = [prefix + name for name in self._base if prefix + name in arrays]
        result = merged._derive((dict.fromkeys(order) | arrays).items())
        result.description = result.description._replace(adapted=frozenset(adapted))
        return result


def _possible_names(lora: Adapter) -> dict[str, None]:
    """Return the names of the tensors that the adapter may change. Some may not exist."""
    names = [x for m in lora.layers for x in (f"{m}.weight", *lora.possible_parameters(m))]
    return dict.fromkeys([*names, *lora.tensors])


class Parameter(NamedTuple):
    """The LoRA factors of one of an adapter's `target_parameters`."""

    name: str  # the parameter's name in the trained model
    a: BaseFloatArray
    b: BaseFloatArray
    transposed: bool  # whether the base model stores the transpose of each expert's `b @ a`


def find_parameters(lora: Adapter, base: WeightMap) -> dict[str, Parameter]:
    """Return the parameter that each layer of the adapter changes, except for ordinary layers."""
    if not lora.config.get("target_parameters"):
        return {}
    family = family_of(base.description.read_config())
    stored = match_names(_possible_names(lora), base, family).names
    shapes = {name: x.shape for name, x in base.items()}
    fits: dict[str, tuple[str, list[bool]]] = {}
    taken: set[str] = set()
    for layer in lora.layers:
        targets = {x: shapes[stored[x]] for x in lora.possible_parameters(layer) if x in stored}
        is_lost = layer.endswith((".base_layer", "experts")) and f"{layer}.weight" not in stored
        if targets or is_lost:
            fits[layer] = _fitting_parameter(lora, layer, targets, taken, family)
            taken.add(fits[layer][0])
    # PEFT treats all fused tensors of a module alike, and a module's tensors are stored alike, so
    # a tensor that is not square decides for the others. That does not hold where transformers
    # transposes the stored tensors as it loads them, because it skips the square ones.
    has_both_layouts = family is not None and family.axes == "either"
    layouts: dict[str, set[bool]] = {}
    for name, options in fits.values():
        is_converted = has_both_layouts and is_input_first(stored[name], shapes, family)
        if len(options) == 1 and len(shapes[stored[name]]) == 3 and not is_converted:
            layouts.setdefault(name.rpartition(".")[0], set()).update(options)
    parameters = {}
    for layer, (name, options) in fits.items():
        if len(options) > 1:
            options = [*layouts.get(name.rpartition(".")[0], ())]
        if len(options) != 1:
            options = [_transposed_by_version(lora, stored[name], family)]
        parts = lora.layers[layer]
        parameters[layer] = Parameter(name, parts["A.weight"], parts["B.weight"], options[0])
    return parameters


def _fitting_parameter(
    lora: Adapter, layer: str, targets: Shapes, taken: set[str], family: Family | None
) -> tuple[str, list[bool]]:
    """Return the one parameter among `targets` that the factors of `layer` fit.

    Also returns the values of `Parameter.transposed` that its shape allows. The parameters in
    `taken` belong to other layers.
    """
    parts, module = lora.layers[layer], layer.replace(".base_layer", "")
    if wrong := sorted({*parts} ^ {"A.weight", "B.weight"}):
        raise FormatError(
            f"{lora.label} {'has' if wrong[0] in parts else 'lacks'} "
            f"{quoted(f'{layer}.lora_{wrong[0]}')}, but each of its target_parameters must have "
            "only lora_A.weight and lora_B.weight. Save it again."
        )
    a, b = parts["A.weight"].shape, parts["B.weight"].shape
    fits = {name: x for name, shape in targets.items() if (x := [*_orientations(a, b, shape)])}
    if len(fits) > 1:
        raise lora.refusal(
            f"its factors for {quoted(module)} fit each of {format_list(fits)}, and PEFT does not "
            "record which parameter they belong to"
        )
    if not fits or taken & {*fits}:
        has = ", ".join(f"{quoted(name)} of shape {shape}" for name, shape in targets.items())
        advice = "Check that the base is the model that was trained"
        raise ShapeError(
            f"{lora.label} has factors of shapes {a} and {b} for a parameter of {quoted(module)}, "
            f"but of its target_parameters the base has {f'only {has}' if has else 'none'} there. "
            f"{advice if family else f'{advice}. {UNKNOWN_FAMILY}'}."
        )
    return fits.popitem()


def _orientations(a: Shape, b: Shape, shape: Shape) -> Iterator[bool]:
    """Yield False if a product of the shapes `b` and `a` fits, and True if its transpose does."""
    if len(a) != 2 or len(b) != 2 or a[0] != b[1] or len(shape) not in (2, 3) or 0 in shape:
        return
    experts = shape[0] if len(shape) == 3 else 1
    if a[0] % experts == 0:
        if shape[-2:] == (b[0], a[1]):
            yield False
        if shape[-2:] == (a[1], b[0]) and experts > 1:  # PEFT treats one expert as a Linear
            yield True


def _transposed_by_version(lora: Adapter, name: str, family: Family | None) -> bool:
    """Return whether the square experts `name` are the transposes of their factors' products.

    PEFT before 0.19 transposes the product for every module. 0.19.0 transposes it unless the module
    sets `is_transposed`, and later releases only if the module sets it.
    """
    if family is None:
        cause = UNKNOWN_FAMILY
    elif (version := lora.peft_version()) is None:
        cause = "Set peft_version in its config to the release of PEFT that trained it"
    else:
        return version < (0, 19, 0) or family.is_transposed == (version > (0, 19, 0))
    raise ShapeError(
        f"The experts in {quoted(name)} are square, and nothing shows whether the adapter's update "
        f"is transposed. {cause}."
    )
