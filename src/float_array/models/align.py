"""`align`, which gives a model's weights the names and layouts of another copy of that model.

A checkpoint and the loaded model, or a published base model and its fine-tune, often differ in a
prefix, in renamed modules, in old buffers, in which tied weights are stored, and in whether experts
are fused. `align` must place every tensor. `align_names` serves the `diff` and `merge` commands,
which report the remaining differences themselves.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from float_array._runtime.messages import format_list, printable, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import Shape
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.hf.config import ties_head, with_config
from float_array.hf.embeddings import HEAD, find_vocabulary, with_explicit_heads
from float_array.hf.families import Family, family_of
from float_array.hf.heads import POOLER, PRETRAINING_HEAD
from float_array.hf.key_mapping import match_names
from float_array.hf.quantization import quantization_of
from float_array.models.align_experts import (
    FUSED,
    UNKNOWN_FAMILY,
    Separate,
    Shapes,
    find_separate,
    is_input_first,
    swapped,
)
from float_array.models.compare import compare
from float_array.weights.name_patterns import format_names, format_problems
from float_array.weights.weight_map import WeightMap, as_weights

# Buffers that a model creates itself, and that only older versions of transformers saved.
_BUFFER = re.compile(r"\.(masked_bias|position_ids|rotary_emb\.inv_freq)$")
_MASK = re.compile(r"(attn|attention)\.(bias|causal_mask)$")  # a mask only if it has four axes

_LEGACY_NAME = re.compile(r"LayerNorm\.(gamma|beta)$")

# The second names of tied weights. A torch file stores them, and a safetensors file does not.
_TIED_ALIAS = re.compile(
    r"(^|\.)(lm_head|embed_tokens|proj_out|vocab_projector|(predictions|lm_head)\.decoder)"
    r"\.(weight|bias)$"
)


def align(weights: Any, like: Mapping[str, Any], *, config: Any = None) -> WeightMap:
    """Return a lazy weight map of `weights` under the names and layouts of `like`.

    This converts between a checkpoint and the `state_dict()` of the loaded transformers model, in
    both directions: it adds or removes a prefix, renames modules, and fuses or separates experts.
    Tied weights get the names that `like` has for them. Buffers that only old versions of
    transformers saved are dropped. Values and dtypes do not change.

    Only separate experts that are not frozen are copied, when they are fused. The call blocks only
    if `like` lacks a head or an embedding that `weights` stores as a separate tensor: it then reads
    that tensor, to check that it is a copy of another.

    Args:
        weights: A weight map, or a mapping or nested tree of arrays.
        like: A mapping of names to shapes, or to objects with a shape, such as `Spec`s, meta
            tensors or the tensors of a live model. Its values are never read.
        config: The model's config.json as a dict, whose `model_type` says how experts are fused.
            By default it is the config of `weights`, or else that of `like`. It ties the output
            head to the embedding only if it sets `tie_word_embeddings`.

    Returns:
        A new `WeightMap`, in the order of `like`. A name of `like` that `weights` has no tensor for
        is omitted.

    Raises:
        ShapeError: A tensor has no place in `like` or has the wrong shape, or the layout of the
            experts is not known.
        DTypeError: Quantized experts would have to change their layout, or an argument has the
            wrong type.
    """
    if not isinstance(config, Mapping | None):
        raise DTypeError(
            f"config must be a dict, not {type(config).__name__}. For a transformers config, pass "
            "its to_dict()."
        )
    model, shapes = as_weights(weights), _shapes_of(like)
    maps = [x for x in (model, like) if isinstance(x, WeightMap)]
    stored = [x.description.read_config() for x in maps]
    configs = stored if config is None else [dict(config)]
    family = family_of(*configs)
    aligned = _Alignment(model, shapes, family, strict=True).result
    placed = {name: x for name, x in aligned.items() if name in shapes}
    if unplaced := [x for x in aligned if x not in placed and not _is_spare(aligned, x, placed)]:
        raise _no_place(aligned, unplaced, [x for x in shapes if x not in placed], family)
    if missing := [name for name in shapes if name not in placed]:
        # A saved config with no flag means a tied head, but `config` may name only a model_type.
        if config is not None and ties_head(dict(config)) is None:
            configs = stored
        configured = with_config(aligned, next(filter(None, configs), None))
        ties = _find_ties(configured, like, missing)
        placed |= {name: aligned[tie] for name, tie in ties.items()}
    if problems := format_problems(
        {
            n: f"has shape {x.shape}, not {shapes[n]}"
            for n, x in placed.items()
            if x.shape != shapes[n]
        }
    ):
        raise ShapeError("\n  ".join(["The weights do not have the shapes of `like`:", *problems]))
    return aligned._derive((name, placed[name]) for name in shapes if name in placed)


class _Alignment:
    """A model's tensors, renamed and converted to match the names and shapes `like`.

    A tensor that has no match keeps its name. If experts cannot be converted, a `strict` alignment
    raises, and any other leaves them as they are.

    Attributes:
        result: The aligned weight map.
        refusals: The errors for the experts that were left as they are.
    """

    def __init__(
        self, weights: WeightMap, like: Shapes, family: Family | None, strict: bool
    ) -> None:
        self._shapes, self._like, self._family = _shapes_of(weights), like, family
        self._weights = weights
        self.refusals: list[ShapeError | DTypeError] = []
        self._renamed: dict[str, str] = {}
        self._converted: dict[str, BaseFloatArray] = {}
        self._replaced: set[str] = set()
        # Separate experts are matched as one tensor, under the name that it has when it is fused.
        self._ours, self._theirs = find_separate(self._shapes, family), find_separate(like, family)
        ours, theirs = _collapsed(self._shapes, self._ours), _collapsed(like, self._theirs)
        # `align` also takes a part of a model, so its prefix need only match most of `weights`.
        size = _count_weights(ours)
        sizes = size, (min(size, _count_weights(theirs)) if strict else _count_weights(theirs))
        self._matches = match_names(ours, theirs, family, sizes)
        pairs = self._matches.names.items()
        self._family_has_both_layouts = family is not None and family.axes == "either"
        self._may_transpose = self._family_has_both_layouts or any(
            self._differ_by_transpose(old, new) for old, new in pairs
        )
        self._codes: set[str] | None = None
        for old, new in pairs:
            try:
                self._place(old, new)
            except (ShapeError, DTypeError) as error:
                if strict:
                    raise
                self.refusals.append(error)
        self.result = _without(weights, self._replaced).rename(self._renamed)
        self.result.update(self._converted)

    def _place(self, old: str, new: str) -> None:
        """Place the tensor or the group of separate experts `old` at its match `new`."""
        ours, theirs = self._ours.get(old), self._theirs.get(new)
        if ours and theirs:
            shared = [key for key in ours.names if key in theirs.names]
            self._renamed |= {ours.names[key]: theirs.names[key] for key in shared}
        elif ours:
            self._refuse_codes(ours.names.values())
            transposed = self._is_input_first(new, self._like, ours.fused_shape(self._shapes))
            self._converted[new] = ours.fuse(self._weights, transposed)
            self._replaced.update(ours.names.values())
        elif theirs:
            self._refuse_codes([old])
            transposed = self._is_input_first(old, self._shapes, theirs.fused_shape(self._like))
            self._converted |= theirs.unfuse(self._weights[old], transposed)
            self._replaced.add(old)
        elif self._may_transpose and self._needs_transpose(old, new):
            self._refuse_codes([old])
            self._converted[new] = self._weights[old].swapaxes(1, 2)
            self._replaced.add(old)
        else:
            self._renamed[old] = new

    def _is_input_first(self, name: str, shapes: Shapes, expected: Shape) -> bool:
        """Return whether the fused tensor `name` is the transpose of its separate experts.

        `expected` is the shape of the separate experts when they are stacked.
        """
        known = is_input_first(name, shapes, self._family)
        options = [False, True] if known is None else [known]
        fits = [x for x in options if shapes[name] == (swapped(expected) if x else expected)]
        if not fits:
            raise ShapeError(
                f"{quoted(name)} has shape {shapes[name]}, but the separate experts that match it "
                f"make up the shape {expected}. Check that both sides have all experts of the same "
                "model."
            )
        if len(fits) > 1:
            raise _unknown_transpose(name, self._family)
        if fits[0] and expected[1] == expected[2] and self._family_has_both_layouts:
            raise _disputed_transpose(name)
        return fits[0]

    def _differ_by_transpose(self, old: str, new: str) -> bool:
        """Return whether the shapes show that two fused tensors are transposes of each other."""
        shape, wanted = self._shapes.get(old, ()), self._like.get(new)
        is_free = self._family is None or self._family_has_both_layouts
        is_swapped = len(shape) == 3 and shape != wanted == swapped(shape)
        return is_free and is_swapped and bool(FUSED.fullmatch(old))

    def _needs_transpose(self, old: str, new: str) -> bool:
        """Return whether to transpose a tensor, in a model whose experts may be transposed."""
        shape = self._shapes[old]
        if len(shape) != 3 or shape[1] != shape[2] or not FUSED.fullmatch(old):
            return self._differ_by_transpose(old, new)
        ours = is_input_first(old, self._shapes, self._family)
        theirs = is_input_first(new, self._like, self._family)
        if ours is None or theirs is None:
            raise _unknown_transpose(old, self._family)
        if ours != theirs:
            raise _disputed_transpose(old)
        return False

    def _refuse_codes(self, names: Collection[str]) -> None:
        if self._codes is None:
            found = quantization_of(self._weights)
            self._codes = set(found.codes if found else ())
        if codes := [name for name in names if name in self._codes]:
            raise DTypeError(
                f"{quoted(codes[0])} is quantized, and its scales would not fit another layout of "
                "the experts. Use dequantize() first."
            )

    def notes(self, label: str, like_label: str) -> list[str]:
        """Describe the changes for the user. The labels name the aligned model and its pattern."""
        names, prefix, has_prefix = self._matches
        notes, renamed = [], []
        if prefix:
            notes.append(f"{like_label if has_prefix else label} lacks the prefix {quoted(prefix)}")
        for old, new in names.items():
            if (is_legacy := bool(_LEGACY_NAME.search(old))) != bool(_LEGACY_NAME.search(new)):
                which = label if is_legacy else like_label
                notes.append(f'{which} uses "gamma" and "beta" for "weight" and "bias"')
            elif old in self._ours or new in self._theirs:
                continue  # no tensor has the name of a group of separate experts
            elif new not in (old, prefix + old, old.removeprefix(prefix)):
                renamed.append(
                    f"{label} has other module names, as in {quoted(old)} for {quoted(new)}"
                )
        if self._converted:
            notes.append(f"the experts of {label} are converted to the layout of {like_label}")
        causes = [str(error).partition(". ")[0] for error in self.refusals[:1]]
        refused = [f"experts are not converted: {cause}" for cause in causes]
        return [*notes, *renamed[:1], *refused]


def _shapes_of(like: Mapping[str, Any]) -> dict[str, Shape]:
    if not isinstance(like, Mapping):
        raise DTypeError(
            f"Expected a mapping of names to arrays or shapes, not {type(like).__name__}. For a "
            "torch module, pass its state_dict()."
        )
    for name, x in like.items():
        if not isinstance(name, str) or not (hasattr(x, "shape") or isinstance(x, tuple | list)):
            raise DTypeError(
                f"{quoted(name)} must be a tensor name with an array or a shape, but its value is "
                f"a {type(x).__name__}. Pass a flat mapping, such as a state_dict()."
            )
    return {n: tuple(x.shape) if hasattr(x, "shape") else as_shape(x) for n, x in like.items()}


def _collapsed(shapes: Shapes, groups: Mapping[str, Separate]) -> dict[str, Shape]:
    """Return `shapes` with one entry, whose shape is empty, for each group of separate experts."""
    grouped = {name for group in groups.values() for name in group.names.values()}
    return {n: x for n, x in shapes.items() if n not in grouped} | dict.fromkeys(groups, ())


def _count_weights(shapes: Shapes) -> int:
    return sum(not _is_buffer(name, shape) for name, shape in shapes.items())


def _is_spare(weights: WeightMap, name: str, placed: Collection[str]) -> bool:
    """Return whether a tensor is an old buffer, or a second name for a tensor in `placed`."""
    if _TIED_ALIAS.search(name) or HEAD.search(name):
        return _equal_tensor(weights, name, placed) is not None
    return _is_buffer(name, weights[name].shape)


def _find_ties(weights: WeightMap, like: Mapping[str, Any], missing: list[str]) -> dict[str, str]:
    """Map names in `missing` to the tensors of `weights` that the config or `like` ties them to."""
    ties = {}
    if weights.description.config is not None:
        ties = find_vocabulary(weights, missing, ()).implied
    present = {_memory_of(like[name]): name for name in weights if name in like}
    ties |= {x: present[key] for x in missing if (key := _memory_of(like[x])) and key in present}
    return {name: ties[name] for name in missing if name in ties}


def _memory_of(tensor: Any) -> Hashable:
    """Return a key that tied tensors share, or None for an object that has no memory."""
    if isinstance(tensor, BaseFloatArray):
        return tensor._fa_source.identity()
    with suppress(AttributeError, RuntimeError):  # only a torch tensor with storage has an address
        if address := tensor.data_ptr():
            return address, tensor.device, tensor.shape, tensor.stride()
    return None


def _no_place(
    weights: WeightMap, unplaced: list[str], missing: list[str], family: Family | None
) -> ShapeError:
    advice = "Drop what is not needed with select(), or rename() it"
    if any("experts." in name for name in unplaced) and any("experts." in x for x in missing):
        if quantization_of(weights):
            advice = "Quantized experts cannot change their layout, so use dequantize() first"
        elif family is None:
            advice = f"{UNKNOWN_FAMILY}, or pass config="
        else:
            advice = f"Check that the config has the model_type of this model. {advice}"
    unfilled = f" Nothing fills its {format_names(missing, 3)}." if missing else ""
    return ShapeError(f"`like` has no place for {format_names(unplaced, 5)}.{unfilled} {advice}.")


def _unknown_transpose(name: str, family: Family | None) -> ShapeError:
    advice = UNKNOWN_FAMILY if family is None else "Include the layer's other fused tensor"
    return ShapeError(
        f"The experts in {quoted(name)} are square, and nothing shows whether they are transposed. "
        f"{advice}."
    )


def _disputed_transpose(name: str) -> ShapeError:
    return ShapeError(
        f"The experts in {quoted(name)} are square, and only one side stores that layer's experts "
        "transposed. transformers 4 reads such a tensor as (experts, in, out), but transformers 5 "
        "as (experts, out, in). Convert the layer yourself, with swapaxes(1, 2)."
    )


def align_names(
    maps: Sequence[WeightMap], labels: Sequence[str], *, must_convert: bool = True
) -> tuple[list[WeightMap], list[str]]:
    """Give several models the tensor names and the layout of experts that the first model has.

    A tensor that has no match stays as it is. Old buffers are dropped unless all models have them.
    A tied weight's second name is added to the other models if the first model has it, and is
    dropped otherwise. This may block to read such weights, to check that they are tied.

    Experts that cannot be converted are an error, because a square tensor would match by name and
    shape in the wrong layout. If `must_convert` is False, they stay as they are and get a note.

    Returns:
        The aligned weight maps, and a note on each change. The notes call the models by `labels`.
    """
    labels = [printable(label) for label in labels]
    notes: list[str] = []
    result = [maps[0]]
    for other, label in zip(maps[1:], labels[1:], strict=True):
        family = family_of(other.description.config, maps[0].description.config)
        alignment = _Alignment(other, _shapes_of(maps[0]), family, strict=False)
        if must_convert and (errors := alignment.refusals):
            raise type(errors[0])(f"{label} cannot be aligned with {labels[0]}. {errors[0]}")
        result.append(alignment.result)
        notes += alignment.notes(label, labels[0])
    common = set(result[0]).intersection(*result[1:])
    for i, (weights, label) in enumerate(zip(result, labels, strict=True)):
        unshared = [name for name in weights if name not in common]
        buffers = [name for name in unshared if _is_buffer(name, weights[name].shape)]
        aliases = {
            name: original
            for name in filter(_TIED_ALIAS.search, unshared)
            if (i == 0 or name not in result[0])
            and (original := _equal_tensor(weights, name, common))
        }
        if buffers:
            notes.append(f"the old buffers of {label} are skipped: {format_list(buffers, 2)}")
        if aliases:
            notes.append(f"{label} has tied weights under a second name: {format_list(aliases, 3)}")
        result[i] = _without(weights, {*buffers, *(aliases if i else ())})
        for other in result[1:] if i == 0 else ():
            other.update({name: other[tie] for name, tie in aliases.items() if name not in other})
    with_heads = with_explicit_heads(result)
    for old, new, label in zip(result, with_heads, labels, strict=True):
        notes += [f"the head of {label} is its embedding"] * (len(new) > len(old))
    return with_heads, list(dict.fromkeys(notes))


def drop_unused_head(base: WeightMap, tuned: WeightMap, label: str) -> tuple[WeightMap, list[str]]:
    """Drop any pretraining head or pooler of `base` that the fine-tuned model lacks.

    Returns:
        The remaining weight map, and a list with a note on the dropped tensors if there are any.
    """
    absent = [name for name in base if name not in tuned]
    head = [name for name in absent if PRETRAINING_HEAD.match(name) or POOLER.match(name)]
    note = f"the head that only {printable(label)} has is skipped: {format_list(head, 3)}"
    return _without(base, set(head)), [note] if head else []


def _without(weights: WeightMap, names: Collection[str]) -> WeightMap:
    return weights._derive((name, x) for name, x in weights.items() if name not in names)


def _is_buffer(name: str, shape: Shape) -> bool:
    return bool(_BUFFER.search(name) or (_MASK.search(name) and len(shape) == 4))


def _equal_tensor(weights: WeightMap, name: str, among: Collection[str]) -> str | None:
    """Return the name in `among` of a tensor that has the same values as `name`, or None."""
    array = weights[name]
    for other, candidate in weights.items():
        if other in among and (candidate.shape, candidate.dtype) == (array.shape, array.dtype):
            same = candidate._fa_source.identity() == array._fa_source.identity()
            if same or compare({name: array}, {name: candidate}):
                return other
    return None
