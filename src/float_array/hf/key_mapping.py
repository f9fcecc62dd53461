"""Matches the tensor names of two copies of a model, such as a checkpoint and the loaded model.

The names can differ, because transformers renames some tensors as it loads them, and because a
model with a head puts the other tensors under a prefix. An adapter uses the loaded names.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from float_array._runtime.messages import format_list, quoted
from float_array.errors import ShapeError
from float_array.hf.families import Family

# transformers renames these tensors when it loads them. Each rule maps the stored name and the
# loaded name to the same string.
_RENAME_RULES = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        (r"\.in_proj_weight$", ".weight"),  # of torch's MultiheadAttention
        (r"^embed_out\.", "lm_head."),
        # LLaVA, Gemma 3, Qwen-VL and similar models
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
        (r"^model\.(?=(visual|(vision|audio)_tower|multi_modal_projector)\.|image_newline)", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        # ViT and similar models
        (r"\bencoder\.layer\.", "layers."),
        (r"\.attention\.attention\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"(?<=\d)\.output\.dense\.", ".mlp.fc2."),
    )
]

_MAX_PREFIX_PARTS = 4  # the longest prefix that is tried, in dot-separated parts


class Matches(NamedTuple):
    """The result of `match_names`."""

    names: dict[str, str]  # the match of each wanted name that has one
    prefix: str = ""  # the outer prefix that only one side has
    wanted_has_prefix: bool = False


def match_names(
    wanted: Collection[str],
    names: Collection[str],
    family: Family | None = None,
    sizes: tuple[int, int] | None = None,
) -> Matches:
    """Map each name in `wanted` to the name in `names` that refers to the same tensor.

    Either side may lack an outer prefix, such as "transformer.". A name with no match is omitted,
    and no two names get the same match.

    Args:
        wanted: The names to look for.
        names: The names to choose from.
        family: The model's family, if it is known.
        sizes: The number of tensors on each side, if the sides may be unrelated models. A prefix
            then counts only if it is the only one that matches most of the side that lacks it.

    Raises:
        ShapeError: Several prefixes would match equally well, and `sizes` is None.
    """
    found = {name: name for name in wanted if name in names}
    if len(found) == len(wanted):
        return Matches(found)
    rules = [(re.compile(old), new) for old, new in (family.renames if family else ())]
    normalize = partial(_normalize, rules + _RENAME_RULES)
    left, right = (
        _by_key((x for x in side if x not in found), normalize) for side in (wanted, names)
    )
    for key in [key for key in left if key in right]:
        found[left.pop(key)] = right.pop(key)
    # One missing prefix must explain all the remaining names.
    options = [
        Matches(pairs, prefix, True) for prefix, pairs in _prefixed(left, right, normalize).items()
    ] + [
        Matches({short: long for long, short in pairs.items()}, prefix)
        for prefix, pairs in _prefixed(right, left, normalize).items()
    ]
    if sizes is not None:
        options = [x for x in options if 2 * len(x.names) > sizes[x.wanted_has_prefix]]
    else:  # a prefix of a name that has already matched cannot be the missing one
        present = {name.partition(".")[0] for name in (*found, *found.values())}
        options = [x for x in options if x.prefix.partition(".")[0] not in present]
    if not options:
        return Matches(found)
    best = max(options, key=lambda x: len(x.names))
    rivals = [x for x in options if not x.names.items() <= best.names.items()]
    if rivals and sizes is not None:
        return Matches(found)
    if tied := [x.prefix[:-1] for x in rivals if len(x.names) == len(best.names)]:
        raise ShapeError(
            f"The base model has no tensor named {quoted(next(iter(best.names)))}, and any of "
            f"{format_list([best.prefix[:-1], *tied])} could be the prefix that one side lacks. "
            "Rename one side."
        )
    return best._replace(names=found | best.names)


def _normalize(rules: list[tuple[re.Pattern[str], str]], name: str) -> str:
    for pattern, new in rules:
        if pattern.search(name):  # several times faster than a substitution that finds nothing
            name = pattern.sub(new, name)
    return name


def _by_key(names: Iterable[str], normalize: Callable[[str], str]) -> dict[str, str]:
    """Index tensor names by their normalized forms. Names that share such a form are omitted."""
    keys = {name: normalize(name) for name in names}
    counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if counts[key] == 1}


def _prefixed(
    long: dict[str, str], short: dict[str, str], normalize: Callable[[str], str]
) -> dict[str, dict[str, str]]:
    """For each prefix, map the names in `long` to those in `short` that lack only that prefix.

    Both arguments index tensor names by their normalized forms.
    """
    by_prefix: dict[str, dict[str, str]] = {}
    for name in long.values() if short else ():
        for prefix, rest in _prefix_splits(name):
            if (match := short.get(normalize(rest))) is not None:
                by_prefix.setdefault(prefix, {}).setdefault(match, name)
    return {prefix: {x: y for y, x in pairs.items()} for prefix, pairs in by_prefix.items()}


def _prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a tensor name into a prefix and the rest, at an early dot."""
    end = 0
    for part in name.split(".", _MAX_PREFIX_PARTS)[:-1]:
        if part.isdecimal():  # a prefix never includes a layer index
            return
        end += len(part) + 1
        yield name[:end], name[end:]
