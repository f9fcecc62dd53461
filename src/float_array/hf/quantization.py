"""Detects whether a model is quantized, from its config and its tensors.

A quantized layer stores low-precision values, called codes, together with scales. The table of
tensor names that each scheme uses is in `weights/scales.py`, and the decoders are in
`models/quant/`.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from float_array._runtime.messages import quoted, warn
from float_array.errors import DTypeError, FormatError
from float_array.weights.scales import holds_codes, schemes_by_codes
from float_array.weights.weight_map import WeightMap

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")

# Side files that mark a model as quantized, written by ModelOpt, GPTQ, AWQ, EXL3 and
# llm-compressor.
QUANTIZATION_FILES = re.compile(r"(hf_)?quant(ize|ization)?_config\.json|recipe\.yaml")
MISTRAL_CONFIG = "params.json"  # has the same quantization entries as config.json
METADATA_KEY = "_quantization_metadata"  # written by ComfyUI
_EXPERT_DTYPE = "expert_dtype"  # DeepSeek V4 has this setting beside its quantization config

# The integer buffers of unquantized models, which must not be mistaken for codes.
_INTEGER_BUFFER = re.compile(r"(_ids|_index|num_batches_tracked|attn\.bias)$")


class Quantized(NamedTuple):
    """A model's quantization scheme, and the names of the tensors that hold quantized values."""

    scheme: str
    codes: list[str]


def settings_in(config: Any) -> dict[str, Any]:
    """Return the `quantization_config` in a model's config, or an empty dict if there is none.

    It may be at the top level or in a section. A result that is not empty has a "quant_method".
    """
    sections = [config, *config.values()] if isinstance(config, dict) else []
    for section in sections:
        for key in CONFIG_KEYS:
            if isinstance(section, dict) and (entry := section.get(key)):
                # MLX reads only this entry. Another may be left from the model that it converted.
                if (
                    isinstance(own := section.get("quantization"), dict)
                    and _method_of(own) == "mlx"
                ):
                    entry = own
                settings = _normalized(
                    entry if isinstance(entry, dict) else {"quant_method": entry}
                )
                if _EXPERT_DTYPE in section:
                    settings = {_EXPERT_DTYPE: section[_EXPERT_DTYPE]} | settings
                return settings | {"quant_method": _method_of(settings) or key}
    return {}


def settings_in_file(content: Any) -> dict[str, Any]:
    """Return the quantization settings in the contents of a side file, or an empty dict.

    The file either has the settings as an entry, as config.json does, or consists of them.
    """
    if not isinstance(content, dict):
        return {}
    method = _method_of(content)
    if method == "mlx" or (method is None and "bits" in content):  # MLX has no such file
        content, method = content | {"quant_method": "gptq"}, "gptq"
    settings = settings_in({CONFIG_KEYS[0]: content} if method else content)
    only_kv_cache = settings.get("quant_method") == "modelopt" and not settings.get("quant_algo")
    return {} if only_kv_cache else settings


def settings_of(weights: WeightMap) -> dict[str, Any]:
    """Return a model's quantization settings, from its config or else from a side file.

    Raises FormatError if the file that has the settings could not be read.
    """
    if settings := settings_in(weights.description.read_config()):
        return settings
    _, content = weights.description.quantization_file or ("", None)
    if isinstance(content, FormatError):
        raise FormatError(*content.args)
    return settings_in_file(content)


def _normalized(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a quantization config with the usual entries added for those that a maker renames."""
    if isinstance(nested := settings.get("quantization"), dict) and "quant_algo" in nested:
        return nested | settings  # ModelOpt's hf_quant_config.json, copied into config.json
    if "block_size_out" in settings:  # Mistral
        block = [settings["block_size_out"], settings.get("block_size_in")]
        return {"weight_block_size": block} | settings if any(block) else settings
    if "w_bit" in settings:  # early versions of AutoAWQ
        return {
            "bits": settings["w_bit"],
            "group_size": settings.get("q_group_size", 128),
        } | settings
    return settings


def _method_of(settings: dict[str, Any]) -> str | None:
    """Return the method that a quantization config names, or that its other entries imply."""
    if isinstance(method := settings.get("quant_method"), str):
        # Some releases name a backend of their server, such as "modelopt_fp4".
        return "modelopt" if method.lower().startswith("modelopt_") else method.lower()
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return "bitsandbytes"
    if isinstance(kind := settings.get("qformat_weight"), str):  # in Mistral's params.json
        return "fp8" if kind == "fp8_e4m3" else kind
    implied = {"quant_algo": "modelopt", "w_bit": "awq", "zero_point": "awq", "desc_act": "gptq"}
    if key := next(filter(settings.__contains__, implied), None):
        return implied[key]
    return "mlx" if "bits" in settings and "group_size" in settings else None


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a model's config without any quantization config."""

    def strip(section: dict[str, Any]) -> dict[str, Any]:
        found = [key for key in CONFIG_KEYS if section.get(key)]
        dropped = [*found, _EXPERT_DTYPE] if found else []
        return {key: x for key, x in section.items() if key not in dropped}

    return {key: strip(x) if isinstance(x, dict) else x for key, x in strip(config).items()}


def _configured_scheme(weights: WeightMap) -> str | None:
    _, content = weights.description.quantization_file or ("", None)
    settings = settings_in(weights.description.read_config()) or settings_in_file(content)
    return settings.get("quant_method")


def quantization_of(weights: WeightMap) -> Quantized | None:
    """Return a model's quantization scheme and its quantized tensors' names, or None if none.

    This looks only at the config and at the tensors' names, shapes and dtypes. It reads no values.
    """
    scheme, found = _configured_scheme(weights), schemes_by_codes(weights)
    codes = list(found)
    if scheme is not None:
        others = (name for name, x in weights.items() if name not in found and holds_codes(x))
        codes += [name for name in others if not _INTEGER_BUFFER.search(name)]
    return Quantized(scheme or found[codes[0]], codes) if codes else None


def refuse_quantized(weights: WeightMap, verb: str, among: Collection[str] | None = None) -> None:
    """Raise DTypeError if a weight map contains quantized tensors.

    `verb` names the refused operation, such as "cast". If `among` is given, only those tensors
    count. If the config names a quantization scheme but no tensor is quantized, this only warns.
    """
    found = quantization_of(weights)
    codes = [name for name in found.codes if among is None or name in among] if found else []
    if found and codes:
        more = f" and {len(codes) - 1:,} more" if len(codes) > 1 else ""
        raise DTypeError(
            f"These weights are quantized ({quoted(found.scheme)}): the values of "
            f"{quoted(codes[0])}{more} are codes, which mean nothing without their scales, so they "
            f"cannot be {verb}. Use dequantize() first, start from the unquantized model, or copy "
            "the weights unchanged."
        )
    if not found and (scheme := _configured_scheme(weights)):
        warn(
            f"The config says that the model is quantized ({quoted(scheme)}), but none of these "
            f"tensors holds codes, so they are {verb} as plain weights."
        )
