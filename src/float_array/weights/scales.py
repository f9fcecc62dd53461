"""The naming schemes by which the tensors of quantized layers are recognized.

A quantized layer has a tensor of codes (the quantized values), and tensors of scales or other
parameters that are needed to decode them. These tensors must be selected and renamed together.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from float_array.arrays.base import BaseFloatArray
from float_array.weights.ties import NamedArrays


class Scheme(NamedTuple):
    """How a quantization scheme names its tensors, as suffixes that follow the layer's name.

    A layer counts as quantized if it has both a tensor of codes (the quantized values) and a tensor
    of scales.
    """

    name: str
    codes: str  # the literal suffix of the tensor of codes
    scales: str  # a regular expression for the suffix of the tensor of scales
    any_dtype: bool = False  # the codes may be stored with an ordinary float dtype


SCHEMES = (
    Scheme("bitsandbytes", "", r"\.(absmax|quant_map|quant_state\.bitsandbytes__\w+)", True),
    Scheme("bitsandbytes", ".weight", r"\.SCB"),
    Scheme("GPTQ or AWQ", ".qweight", r"\.(qzeros|w?scales|scaled_zeros)"),
    Scheme("compressed-tensors", ".weight_packed", r"\.weight_(scale|shape)"),
    Scheme("MXFP4", "blocks", r"scales"),
    Scheme("ModelOpt", "", r"_weight_scale"),  # fused experts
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

# Matches the last part of the name of a scale, a zero point or another quantization parameter.
_SCALE_LIKE = re.compile(
    r"scale|zero|absmax|quant|g_idx|shape|format|^(biases|SCB|codebooks|s|s[uv]h?|q_\w+)$"
)
_CODES_SUFFIX = re.compile(r"(blocks|packed|qdata)$")


def holds_codes(array: BaseFloatArray) -> bool:
    """Return whether an array's dtype suggests quantized values and not ordinary weights."""
    dtype = array.dtype
    return dtype.kind != "b" and (dtype.itemsize == 1 or (dtype.kind in "iu" and array.ndim > 1))


def schemes_by_codes(weights: NamedArrays) -> dict[str, str]:
    """Return the quantization scheme, such as "MLX", of each quantized tensor, by tensor name.

    A tensor is recognized by its name and dtype, and only if its scales are also in `weights`.
    """
    last_parts = {name: name.rpartition(".")[2] for name in weights}
    candidates = {part for part in set(last_parts.values()) if _ANY_SCALES.search(f".{part}")}
    by_codes: dict[str, str] = {}
    # The leading dot lets a suffix also match in a single layer's state dict, which has no prefix.
    for name in (f".{name}" for name, part in last_parts.items() if part in candidates):
        for scheme in SCHEMES:
            if match := re.search(f"{scheme.scales}$", name):
                codes = (name[: match.start()] + scheme.codes)[1:]
                if codes in weights and (scheme.any_dtype or holds_codes(weights[codes])):
                    by_codes.setdefault(codes, scheme.name)
                    break
    return by_codes


def scales_by_codes(weights: NamedArrays) -> dict[str, list[str]]:
    """Map each quantized tensor's name to the names of its scales, zero points and the like."""
    if not (schemes := schemes_by_codes(weights)):
        return {}
    modules: dict[str, list[str]] = {}
    for name in weights:
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    counts = Counter(codes.rpartition(".")[0] for codes in schemes)
    by_codes = {}
    for codes in schemes:
        module = codes.rpartition(".")[0]
        # A module of fused experts has several tensors of codes, so match scales by prefix.
        start = "" if counts[module] == 1 else _CODES_SUFFIX.sub("", codes).rstrip("_") + "_"
        by_codes[codes] = [*modules.get(codes, ()), *modules.get(f"{codes}.quant_state", ())] + [
            name
            for name in modules[module]
            if name not in schemes
            and name.startswith(start)
            and _SCALE_LIKE.search(name.rpartition(".")[2])
        ]
    return by_codes


def renamed_scales(weights: NamedArrays, new_names: Mapping[str, str]) -> dict[str, str]:
    """Return new names for quantization scales, so that they follow their renamed weights.

    `new_names` maps every tensor's old name to its new name. The result does the same for the
    scales that `new_names` leaves unchanged although it renames their quantized tensor.
    """
    moved = {}
    for codes, scales in scales_by_codes(weights).items():
        new = new_names[codes]
        for name in scales if new != codes else ():
            if new_names[name] == name:
                module = new[: new.rfind(".") + 1]
                inside = name.startswith(codes)
                moved[name] = new + name[len(codes) :] if inside else module + name.split(".")[-1]
    return moved
