"""What a `quantization_config` says of a layer, and which ones can be dequantized."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.base.dtypes import Shape
from float_array.errors import DTypeError, FormatError

COMPRESSED = "compressed-tensors"

_METHODS = ("fp8", "fbgemm_fp8", COMPRESSED)
_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block", None)


class Scaling(NamedTuple):
    bits: int = 8
    block: Shape = ()  # what one scale covers of the last axes
    symmetric: bool = True


def cannot_open(scheme: object, reason: str = "") -> DTypeError:
    return DTypeError(
        f"These weights are quantized ({quoted(scheme)}) in a way that cannot be undone"
        f"{reason and ': '}{reason}. Only float8 with its scales can, and the 4-bit and 8-bit "
        "integers of compressed-tensors with their config. Start from the model before it was "
        "quantized, or copy it as it is."
    )


def check_scheme(settings: dict[str, Any]) -> None:
    """Raise DTypeError for all but the schemes that are known to be (code - zero) * scale."""
    method = settings.get("quant_method")
    if settings and method not in _METHODS:
        raise cannot_open(method)
    if settings.get("expert_dtype") not in (None, "fp8"):
        raise cannot_open(method, f"its experts are {quoted(settings['expert_dtype'])}")
    if method != COMPRESSED:
        return
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise cannot_open(method, f"it has a {key}")
    if (sparse := _section(settings, "sparsity_config").get("format")) not in (None, "dense"):
        raise cannot_open(method, f"its format is {quoted(sparse)}")
    for group in _groups(settings) or [{}]:
        layer = _section(group, "weights")
        if (form := group.get("format") or settings.get("format")) not in _FORMATS:
            raise cannot_open(method, f"its format is {quoted(form)}")
        if layer.get("strategy") not in _STRATEGIES:
            raise cannot_open(method, f"its strategy is {quoted(layer['strategy'])}")
        if form == "pack-quantized" and layer.get("num_bits", 8) not in (4, 8):
            raise cannot_open(method, f"its codes have {quoted(layer['num_bits'])} bits")


def scalings_by_module(settings: dict[str, Any]) -> Callable[[str], list[Scaling]]:
    """Gives how a layer may be stored. A file does not show which class of layer it was."""
    groups = _groups(settings)
    targets = {str(target): group for group in groups for target in group.get("targets") or ()}
    classes = [group for target, group in targets.items() if re.match(r"[A-Z]\w*$", target)]
    patterns = [
        (_compiled(target), targets[target]) for target in sorted(targets) if target[:3] == "re:"
    ]

    def scalings(module: str) -> list[Scaling]:
        if not groups:
            return [Scaling(block=_sizes(settings.get("weight_block_size") or ()))]
        # In the order of compressed-tensors: a name before a pattern.
        named = targets.get(module) or next((x for p, x in patterns if p.match(module)), None)
        return [_scaling(group["weights"]) for group in ([named] if named else classes or groups)]

    return scalings


def _scaling(layer: dict[str, Any]) -> Scaling:
    size, block = layer.get("group_size"), layer.get("block_structure") or ()
    if isinstance(block, str):  # as older versions wrote it
        block = [int(n) for n in re.findall(r"\d+", block)]
    block = _sizes(block or ([size] if size not in (None, -1) else ()))
    (bits,) = _sizes([layer.get("num_bits", 8)])
    return Scaling(bits, block, bool(layer.get("symmetric", True)))


def _sizes(sizes: Any) -> Shape:
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and n > 0 for n in sizes):
        raise FormatError(f"The quantization_config has {quoted(sizes)} where sizes belong.")
    return tuple(sizes)


def _compiled(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise FormatError(f"The quantization_config has {quoted(target)}: {error}.") from None


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    return [x for x in _section(settings, "config_groups").values() if _section(x, "weights")]


def _section(parent: Any, key: str) -> dict[str, Any]:
    found = parent.get(key) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}
