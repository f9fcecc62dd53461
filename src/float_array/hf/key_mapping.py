"""Matches the tensor names of a loaded transformers model to the names in its checkpoint.

The two can differ, because transformers renames some tensors as it loads them. An adapter uses the
loaded names.
"""

import re
from collections import Counter
from collections.abc import Collection

from float_array._runtime.messages import format_list, quoted
from float_array.errors import ShapeError

# transformers renames these tensors when it loads them. Each rule maps the stored name and the
# loaded name to the same string.
_RENAME_RULES = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        (r"\.in_proj_weight$", ".weight"),  # of torch's MultiheadAttention
        (r"^embed_out\.", "lm_head."),
        # LLaVA and similar models
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
        (r"^model\.(?=(visual|vision_tower|multi_modal_projector)\.)", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        # ViT and similar models
        (r"\bencoder\.layer\.", "layers."),
        (r"\.attention\.attention\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"(?<=\d)\.output\.dense\.", ".mlp.fc2."),
    )
]


def _normalize(name: str) -> str:
    for pattern, new in _RENAME_RULES:
        name = pattern.sub(new, name)
    return name


def match_names(wanted: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map each name in `wanted` to the name in `names` that refers to the same tensor.

    Either side may lack an outer prefix, such as "transformer.". A name with no match is omitted,
    and no two names get the same match.

    Raises:
        ShapeError: Several prefixes would match equally well.
    """
    if all(name in names for name in wanted):
        return {name: name for name in wanted}
    normalized = {name: _normalize(name) for name in names}
    counts = Counter(normalized.values())
    index = {key: name for name, key in normalized.items() if counts[key] == 1}
    wanted_keys = {name: _normalize(name) for name in wanted}
    found = {
        n: n if n in names else index[x] for n, x in wanted_keys.items() if n in names or x in index
    }
    unmatched = {x: name for name, x in wanted_keys.items() if name not in found}
    # One missing prefix must explain all the remaining names. A prefix of a name that has already
    # matched cannot be the missing one.
    present = {wanted_keys[name].partition(".")[0] for name in found}
    by_prefix: dict[str, dict[str, str]] = {}
    for x, name in unmatched.items():
        prefix, _, rest = x.partition(".")
        if rest in index and prefix not in present:
            by_prefix.setdefault(prefix, {})[name] = index[rest]
    for x, name in index.items():
        prefix, _, rest = x.partition(".")
        if rest in unmatched and prefix not in present:
            by_prefix.setdefault(prefix, {})[unmatched[rest]] = name
    most = max(map(len, by_prefix.values()), default=0)
    best = [prefix for prefix, matches in by_prefix.items() if len(matches) == most]
    if len(best) > 1:
        raise ShapeError(
            f"The base model has no tensor named {quoted(next(iter(by_prefix[best[0]])))}, and "
            f"any of {format_list(best)} could be the prefix that one side lacks. Rename one side."
        )
    found |= by_prefix[best[0]] if best else {}
    first_match = {stored: name for name, stored in reversed(found.items())}
    return {name: stored for stored, name in first_match.items()}
