"""Whether a model is quantized, by its config and its tensors."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted, warn
from float_array.errors import DTypeError
from float_array.weights.scales import holds_codes, schemes_by_codes
from float_array.weights.weight_map import WeightMap

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")

# Files that say that a model is quantized: of ModelOpt, GPTQ, AWQ, EXL3 and llm-compressor.
QUANTIZATION_FILES = re.compile(r"(hf_)?quant(ize|ization)?_config\.json|recipe\.yaml")
MISTRAL_CONFIG = "params.json"  # which has the same entries
METADATA_KEY = "_quantization_metadata"  # of ComfyUI

_BUFFER = re.compile(r"(_ids|_index|num_batches_tracked|attn\.bias)$")  # integers of plain models


class Quantized(NamedTuple):
    scheme: str
    codes: list[str]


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


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model in plain weights."""

    def plain(section: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in section.items() if not (key in CONFIG_KEYS and x)}

    return {key: plain(x) if isinstance(x, dict) else x for key, x in plain(config).items()}


def configured(config: Any) -> str | None:
    """The scheme that it names."""
    return settings_in(config).get("quant_method")


def quantized(weights: WeightMap) -> Quantized | None:
    """What its names and its folder's config show. Reads no values."""
    scheme, found = configured(weights.description.read_config()), schemes_by_codes(weights)
    codes = list(found)
    if scheme is not None:
        codes += [
            name
            for name, array in weights.items()
            if name not in found and holds_codes(array) and not _BUFFER.search(name)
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
    if not found and (scheme := configured(weights.description.read_config())):
        warn(
            f"The config says that the model is quantized ({quoted(scheme)}), but none of these "
            f"tensors holds codes, so they are {verb} as plain weights."
        )
