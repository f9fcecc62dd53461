"""One model's tensors under the names of another, that was saved with other habits."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from float_array._runtime.messages import format_list, printable, quoted
from float_array.hf.embeddings import with_heads_alike
from float_array.hf.heads import POOLER, PRETRAINING_HEAD
from float_array.models.compare import compare
from float_array.weights.weight_map import WeightMap

# What a model builds by itself, and only older versions of transformers saved.
_BUFFER = re.compile(r"\.(masked_bias|position_ids|rotary_emb\.inv_freq)$")
_MASK = re.compile(r"(attn|attention)\.(bias|causal_mask)$")  # if it has four axes

_FORMER = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")
_PRESENT = {"gamma": "weight", "beta": "bias"}

# The second names of tied weights, which a torch file has and safetensors leaves out.
_TWIN = re.compile(
    r"(^|\.)(lm_head|embed_tokens|proj_out|vocab_projector|(predictions|lm_head)\.decoder)"
    r"\.(weight|bias)$"
)

_LONGEST_PREFIX = 4  # in parts between dots


def lined_up(maps: Sequence[WeightMap], labels: Sequence[str]) -> tuple[list[WeightMap], list[str]]:
    """The maps with the first one's names where they have its tensors, and a note of each change.

    Old buffers that not all have are left out. So are the second names of tied weights that the
    first lacks, and the others get those that it has. It may read those tensors.
    """
    labels = [printable(label) for label in labels]
    notes: list[str] = []
    result = [maps[0]]
    for other, label in zip(maps[1:], labels[1:], strict=True):
        names, how = _new_names(maps[0], other, labels[0], label)
        result.append(other.rename(names))
        notes += how
    common = set(result[0]).intersection(*result[1:])
    for i, (weights, label) in enumerate(zip(result, labels, strict=True)):
        alone = [name for name in weights if name not in common]
        buffers = [name for name in alone if _is_buffer(weights, name)]
        twins = {
            name: twin
            for name in filter(_TWIN.search, alone)
            if (i == 0 or name not in result[0]) and (twin := _twin_of(weights, name, common))
        }
        if buffers:
            notes.append(f"the old buffers of {label} are left out: {format_list(buffers, 2)}")
        if twins:
            notes.append(f"{label} has tied weights under a second name: {format_list(twins, 3)}")
        result[i] = _without(weights, {*buffers, *(twins if i else ())})
        for other in result[1:] if i == 0 else ():
            other.update({name: other[twin] for name, twin in twins.items() if name not in other})
    headed = with_heads_alike(result)
    for old, new, label in zip(result, headed, labels, strict=True):
        notes += [f"the head of {label} is its embedding"] * (len(new) > len(old))
    return headed, list(dict.fromkeys(notes))


def without_head(base: WeightMap, tuned: WeightMap, label: str) -> tuple[WeightMap, list[str]]:
    """The base, less any head that its fine-tune has dropped, and a note of that."""
    head = [name for name in base if name not in tuned and _is_of_head(name)]
    note = f"the head that only {printable(label)} has is left out: {format_list(head, 3)}"
    return _without(base, set(head)), [note] if head else []


def _is_of_head(name: str) -> bool:
    return bool(PRETRAINING_HEAD.match(name) or POOLER.match(name))


def _without(weights: WeightMap, names: Collection[str]) -> WeightMap:
    return weights._derive((name, x) for name, x in weights.items() if name not in names)


def _is_buffer(weights: WeightMap, name: str) -> bool:
    return bool(_BUFFER.search(name) or (_MASK.search(name) and weights[name].ndim == 4))


def _twin_of(weights: WeightMap, name: str, among: Collection[str]) -> str | None:
    """The embedding, or its bias, that has the very values of `name`."""
    array = weights[name]
    for other, like in weights.items():
        if other in among and (like.shape, like.dtype) == (array.shape, array.dtype):
            same = like._fa_source.identity() == array._fa_source.identity()
            if same or compare({name: array}, {name: like}):
                return other
    return None


def _new_names(
    first: WeightMap, other: WeightMap, ours: str, theirs: str
) -> tuple[dict[str, str], list[str]]:
    """The names in `first` of the tensors that `other` has under others."""
    a = {_present(name): name for name in first if name not in other}
    b = {_present(name): name for name in other if name not in first}
    notes = []
    names = {b[name]: a[name] for name in b if name in a}
    if prefix := _prefix(a, b, other):
        names |= {b[name]: a[prefix + name] for name in b if name not in a and prefix + name in a}
        notes.append(f"{theirs} lacks the prefix {quoted(prefix)}")
    elif prefix := _prefix(b, a, first):
        names |= {b[prefix + name]: a[name] for name in a if name not in b and prefix + name in b}
        notes.append(f"{ours} lacks the prefix {quoted(prefix)}")
    for old, new in names.items():
        if bool(_FORMER.search(old)) != bool(_FORMER.search(new)):
            label = theirs if _FORMER.search(old) else ours
            return names, [*notes, f'{label} says "gamma" and "beta" for "weight" and "bias"']
    return names, notes


def _present(name: str) -> str:
    return _FORMER.sub(lambda found: _PRESENT[found[0]], name)


def _prefix(long: Collection[str], short: Collection[str], bare: WeightMap) -> str | None:
    """What turns most names of `bare` from `short` ones to `long` ones, if just one thing does."""
    counts = Counter(head for name in long for head, rest in _cuts(name) if rest in short)
    size = sum(not _is_buffer(bare, name) for name in bare)
    found = [head for head, count in counts.items() if 2 * count > size]
    return found[0] if len(found) == 1 else None


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    at = 0
    for part in name.split(".", _LONGEST_PREFIX)[:-1]:
        if part.isdecimal():  # a layer of the model, not a wrapper round it
            return
        at += len(part) + 1
        yield name[:at], name[at:]
