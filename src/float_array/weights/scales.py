"""Which tensors are the codes of a quantized layer, and which are their scales, by their names."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from float_array.arrays.base import BaseFloatArray
from float_array.weights.ties import Named


class Scheme(NamedTuple):
    """A layer is quantized if it has both tensors. Each is how a name ends, after the layer's."""

    name: str
    codes: str
    scales: str
    any_dtype: bool = False  # its codes may be stored as if they were ordinary floats


SCHEMES = (
    Scheme("bitsandbytes", "", r"\.(absmax|quant_map|quant_state\.bitsandbytes__\w+)", True),
    Scheme("bitsandbytes", ".weight", r"\.SCB"),
    Scheme("GPTQ or AWQ", ".qweight", r"\.(qzeros|w?scales|scaled_zeros)"),
    Scheme("compressed-tensors", ".weight_packed", r"\.weight_(scale|shape)"),
    Scheme("MXFP4", "blocks", r"scales"),
    Scheme("MLX", ".weight", r"\.scales"),
    Scheme("HQQ", ".W_q", r"\.scale", True),
    Scheme("AQLM", ".codes", r"\.codebooks"),
    Scheme("EXL2", ".q_weight", r"\.q_scale"),
    Scheme("EXL3", ".trellis", r"\.suh?"),
    Scheme("Marlin", ".B", r"\.s"),
    Scheme("quanto", "._data", r"\._scale"),
    Scheme("quanto", "._data._data", r"\._scale"),
    Scheme("torchao", "_qdata", r"_scale(_and_zero)?"),
    Scheme("8-bit optimizer", ".state1", r"\.absmax1"),
    Scheme("fp8", "weight", r"weight_scale_inv", True),
    Scheme("scaled", "", r"[._](scale|scales|scale_inv|scaler|zero_point)"),
    # Any spelling, such as Mistral's qscale_weight and ComfyUI's scale_weight.
    Scheme("scaled", ".weight", r"\.\w*scale\w*"),
)

_ANY_SCALES = re.compile(rf"({'|'.join(x.scales for x in SCHEMES)}|\.bitsandbytes__\w+)$")

# The last part of the name of a scale, a zero point or anything else that describes codes.
_DESCRIBES_CODES = re.compile(
    r"scale|zero|absmax|quant|g_idx|shape|format|^(biases|SCB|codebooks|s|s[uv]h?|q_\w+)$"
)
_END_OF_CODES = re.compile(r"(blocks|packed|qdata)$")


def holds_codes(array: BaseFloatArray) -> bool:
    """Whether it is of a type that no plain model keeps a layer's weights in."""
    dtype = array.dtype
    return dtype.kind != "b" and (dtype.itemsize == 1 or (dtype.kind in "iu" and array.ndim > 1))


def schemes_by_codes(weights: Named) -> dict[str, str]:
    """Each tensor of codes that has its scales beside it, and its scheme."""
    ends = {name: name.rpartition(".")[2] for name in weights}
    likely = {end for end in set(ends.values()) if _ANY_SCALES.search(f".{end}")}
    found: dict[str, str] = {}
    # A lone layer's names have no dot before them.
    for name in (f".{name}" for name, end in ends.items() if end in likely):
        for scheme in SCHEMES:
            if match := re.search(f"{scheme.scales}$", name):
                codes = (name[: match.start()] + scheme.codes)[1:]
                if codes in weights and (scheme.any_dtype or holds_codes(weights[codes])):
                    found.setdefault(codes, scheme.name)
                    break
    return found


def scales_by_codes(weights: Named) -> dict[str, list[str]]:
    """Each tensor of codes, and the scales, zero points and the like that belong with it."""
    if not (schemes := schemes_by_codes(weights)):
        return {}
    modules: dict[str, list[str]] = {}
    for name in weights:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    counts = Counter(codes.rpartition(".")[0] for codes in schemes)
    found = {}
    for codes in schemes:
        module = codes.rpartition(".")[0]
        # Fused experts are several tensors of codes in one module.
        start = "" if counts[module] == 1 else _END_OF_CODES.sub("", codes).rstrip("_") + "_"
        found[codes] = [*modules.get(codes, ()), *modules.get(f"{codes}.quant_state", ())] + [
            name
            for name in modules[module]
            if name not in schemes
            and name.startswith(start)
            and _DESCRIBES_CODES.search(name.rpartition(".")[2])
        ]
    return found


def scales_following(weights: Named, new_names: Mapping[str, str]) -> dict[str, str]:
    """New names for the scales that `new_names` leaves behind as it renames their codes."""
    moved = {}
    for codes, scales in scales_by_codes(weights).items():
        new = new_names[codes]
        for name in scales if new != codes else ():
            if new_names[name] == name:
                module = new[: new.rfind(".") + 1]
                inside = name.startswith(codes)
                moved[name] = new + name[len(codes) :] if inside else module + name.split(".")[-1]
    return moved
