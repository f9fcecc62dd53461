"""Which tensors are codes, that mean nothing without their scales."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from float_array._runtime.caller import warn
from float_array._runtime.text import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.weight_map import WeightMap
from float_array.errors import DTypeError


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
    Scheme("scaled", ".weight", r"\.(scale|scale_weight|scale_inv|w_scale)"),
)

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")

_ANY_SCALES = re.compile(f"({'|'.join(scheme.scales for scheme in SCHEMES)})$")
_BUFFER = re.compile(r"(_ids|_index|num_batches_tracked|attn\.bias)$")  # integers of plain models


class Quantized(NamedTuple):
    scheme: str
    codes: list[str]


def _holds_codes(array: BaseFloatArray) -> bool:
    """Whether it is of a type that no plain model keeps a layer's weights in."""
    dtype = array.dtype
    return dtype.kind != "b" and (dtype.itemsize == 1 or (dtype.kind in "iu" and array.ndim > 1))


def _by_names(weights: WeightMap) -> Iterator[tuple[str, str]]:
    """Each tensor of codes that has its scales beside it, and its scheme."""
    dotted = [f".{name}" for name in weights]  # a lone layer's names have no dot before them
    for name in filter(_ANY_SCALES.search, dotted):
        for scheme in SCHEMES:
            if found := re.search(f"{scheme.scales}$", name):
                codes = (name[: found.start()] + scheme.codes)[1:]
                if codes in weights and (scheme.any_dtype or _holds_codes(weights[codes])):
                    yield codes, scheme.name
                    break


def settings_in(config: Any) -> dict[str, Any]:
    """The `quantization_config` of a model's config, at its top or for one of its parts."""
    sections = [config, *config.values()] if isinstance(config, dict) else []
    for section in sections:
        for key in CONFIG_KEYS:
            if isinstance(section, dict) and (entry := section.get(key)):
                settings = entry if isinstance(entry, dict) else {"quant_method": entry}
                named = isinstance(settings.get("quant_method"), str)
                return settings if named else settings | {"quant_method": key}
    return {}


def configured(config: Any) -> str | None:
    """The scheme that it names."""
    return settings_in(config).get("quant_method")


def quantized(weights: WeightMap) -> Quantized | None:
    """What its names and its folder's config show. Reads no values."""
    scheme, found = configured(weights._origin.read_config()), dict(_by_names(weights))
    codes = list(found)
    if scheme is not None:
        codes += [
            name
            for name, array in weights.items()
            if name not in found and _holds_codes(array) and not _BUFFER.search(name)
        ]
    return Quantized(scheme or found[codes[0]], codes) if codes else None


def refuse_quantized(weights: WeightMap, verb: str, among: Collection[str] | None = None) -> None:
    """Raise DTypeError if any of its tensors, or of those `among` them, are codes."""
    found = quantized(weights)
    codes = [name for name in found.codes if among is None or name in among] if found else []
    if found and codes:
        more = f" and {len(codes) - 1:,} more" if len(codes) > 1 else ""
        raise DTypeError(
            f"These weights are quantized ({quoted(found.scheme)}): the values of "
            f"{quoted(codes[0])}{more} are codes, which mean nothing without their scales, so they "
            f"cannot be {verb}. Use dequantize() first, start from the model before it was "
            "quantized, or copy it as it is."
        )
    if not found and (scheme := configured(weights._origin.read_config())):
        warn(
            f"The config says that the model is quantized ({quoted(scheme)}), but none of these "
            f"tensors holds codes, so they are {verb} as plain weights."
        )
