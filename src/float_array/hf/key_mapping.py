"""Which tensor of a file belongs to a module, though the two are not named alike."""

import re
from collections import Counter
from collections.abc import Collection

from float_array._runtime.messages import format_list, quoted
from float_array.errors import ShapeError

# transformers renames these as it loads them. Each rule takes both spellings to one.
_SPELLINGS = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        (r"\.in_proj_weight$", ".weight"),  # of torch's MultiheadAttention
        (r"^embed_out\.", "lm_head."),
        # LLaVA, and the models that follow it
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
        (r"^model\.(?=(visual|vision_tower|multi_modal_projector)\.)", ""),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        # ViT, and the models that follow it
        (r"\bencoder\.layer\.", "layers."),
        (r"\.attention\.attention\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"(?<=\d)\.output\.dense\.", ".mlp.fc2."),
    )
]


def _spelled(name: str) -> str:
    for pattern, new in _SPELLINGS:
        name = pattern.sub(new, name)
    return name


def places(wanted: Collection[str], names: Collection[str]) -> dict[str, str]:
    """The one of `names` for each of `wanted` that has one to itself.

    Either side may have been saved without its outermost module, such as "transformer.".
    """
    if all(name in names for name in wanted):
        return {name: name for name in wanted}
    spelled = {name: _spelled(name) for name in names}
    counts = Counter(spelled.values())
    index = {plain: name for name, plain in spelled.items() if counts[plain] == 1}
    plain = {name: _spelled(name) for name in wanted}
    found = {n: n if n in names else index[x] for n, x in plain.items() if n in names or x in index}
    left = {x: name for name, x in plain.items() if name not in found}
    # One prefix serves for all, and those who have it on both sides show that it is not missing.
    present = {plain[name].partition(".")[0] for name in found}
    options: dict[str, dict[str, str]] = {}
    for x, name in left.items():
        prefix, _, rest = x.partition(".")
        if rest in index and prefix not in present:
            options.setdefault(prefix, {})[name] = index[rest]
    for x, name in index.items():
        prefix, _, rest = x.partition(".")
        if rest in left and prefix not in present:
            options.setdefault(prefix, {})[left[rest]] = name
    most = max(map(len, options.values()), default=0)
    best = [prefix for prefix, option in options.items() if len(option) == most]
    if len(best) > 1:
        raise ShapeError(
            f"{quoted(next(iter(options[best[0]])))} has no place in the base as it is named, and "
            f"any of {format_list(best)} could be the prefix that one side lacks. Rename one side."
        )
    found |= options[best[0]] if best else {}
    return {name: at for at, name in {at: name for name, at in reversed(found.items())}.items()}
