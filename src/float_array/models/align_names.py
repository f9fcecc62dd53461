"""Aligns the tensor names of models that different versions of transformers have saved.

A published base model and its fine-tune often differ in a prefix, in old buffers, or in which tied
weights are stored. The `diff` and `merge` commands remove such differences first.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from float_array._runtime.messages import format_list, printable, quoted
from float_array.hf.embeddings import with_explicit_heads
from float_array.hf.heads import POOLER, PRETRAINING_HEAD
from float_array.models.compare import compare
from float_array.weights.weight_map import WeightMap

# Buffers that a model creates itself, and that only older versions of transformers saved.
_BUFFER = re.compile(r"\.(masked_bias|position_ids|rotary_emb\.inv_freq)$")
_MASK = re.compile(r"(attn|attention)\.(bias|causal_mask)$")  # a mask only if it has four axes

_LEGACY_NAME = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")
_MODERN_NAMES = {"gamma": "weight", "beta": "bias"}

# The second names of tied weights. A torch file stores them, and a safetensors file does not.
_TIED_ALIAS = re.compile(
    r"(^|\.)(lm_head|embed_tokens|proj_out|vocab_projector|(predictions|lm_head)\.decoder)"
    r"\.(weight|bias)$"
)

_MAX_PREFIX_PARTS = 4  # the longest prefix that is tried, in dot-separated parts


def align_names(
    maps: Sequence[WeightMap], labels: Sequence[str]
) -> tuple[list[WeightMap], list[str]]:
    """Rename the tensors of several models to match the first model.

    Old buffers are dropped unless all models have them. A tied weight's second name is added to the
    other models if the first model has it, and is dropped otherwise. This may block to read such
    weights, to check that they are tied.

    Returns:
        The aligned weight maps, and a note on each change. The notes call the models by `labels`.
    """
    labels = [printable(label) for label in labels]
    notes: list[str] = []
    result = [maps[0]]
    for other, label in zip(maps[1:], labels[1:], strict=True):
        names, new_notes = _new_names(maps[0], other, labels[0], label)
        result.append(other.rename(names))
        notes += new_notes
    common = set(result[0]).intersection(*result[1:])
    for i, (weights, label) in enumerate(zip(result, labels, strict=True)):
        unshared = [name for name in weights if name not in common]
        buffers = [name for name in unshared if _is_buffer(weights, name)]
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


def _is_buffer(weights: WeightMap, name: str) -> bool:
    return bool(_BUFFER.search(name) or (_MASK.search(name) and weights[name].ndim == 4))


def _equal_tensor(weights: WeightMap, name: str, among: Collection[str]) -> str | None:
    """Return the name in `among` of a tensor that has the same values as `name`, or None."""
    array = weights[name]
    for other, candidate in weights.items():
        if other in among and (candidate.shape, candidate.dtype) == (array.shape, array.dtype):
            same = candidate._fa_source.identity() == array._fa_source.identity()
            if same or compare({name: array}, {name: candidate}):
                return other
    return None


def _new_names(
    first: WeightMap, other: WeightMap, first_label: str, other_label: str
) -> tuple[dict[str, str], list[str]]:
    """Map tensor names of the model `other` to the names that `first` has for the same tensors.

    Also returns notes for the user on how the names differed, such as in a missing prefix.
    """
    a = {_modern_name(name): name for name in first if name not in other}
    b = {_modern_name(name): name for name in other if name not in first}
    notes = []
    names = {b[name]: a[name] for name in b if name in a}
    if prefix := _missing_prefix(a, b, other):
        names |= {b[name]: a[prefix + name] for name in b if name not in a and prefix + name in a}
        notes.append(f"{other_label} lacks the prefix {quoted(prefix)}")
    elif prefix := _missing_prefix(b, a, first):
        names |= {b[prefix + name]: a[name] for name in a if name not in b and prefix + name in b}
        notes.append(f"{first_label} lacks the prefix {quoted(prefix)}")
    for old, new in names.items():
        if bool(_LEGACY_NAME.search(old)) != bool(_LEGACY_NAME.search(new)):
            label = other_label if _LEGACY_NAME.search(old) else first_label
            return names, [*notes, f'{label} uses "gamma" and "beta" for "weight" and "bias"']
    return names, notes


def _modern_name(name: str) -> str:
    """Replace the legacy LayerNorm names "gamma" and "beta" with "weight" and "bias"."""
    return _LEGACY_NAME.sub(lambda found: _MODERN_NAMES[found[0]], name)


def _missing_prefix(
    long: Collection[str], short: Collection[str], unprefixed: WeightMap
) -> str | None:
    """Find a prefix, such as "transformer.", that the names in `long` have and in `short` lack.

    `unprefixed` is the model that `short` comes from. Returns None unless exactly one prefix makes
    more than half of its tensor names match.
    """
    counts = Counter(prefix for x in long for prefix, rest in _prefix_splits(x) if rest in short)
    size = sum(not _is_buffer(unprefixed, name) for name in unprefixed)
    found = [prefix for prefix, count in counts.items() if 2 * count > size]
    return found[0] if len(found) == 1 else None


def _prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a tensor name into a prefix and the rest, at an early dot."""
    end = 0
    for part in name.split(".", _MAX_PREFIX_PARTS)[:-1]:
        if part.isdecimal():  # a prefix never includes a layer index
            return
        end += len(part) + 1
        yield name[:end], name[end:]
