"""Quantization settings that older releases store in a file of their own, not in config.json."""

from collections.abc import Callable, Iterable
from typing import Any

from float_array.errors import FormatError
from float_array.hf.quantization import CONFIG_KEYS, settings_in

# The files that may have the settings, by the last part of the name of a quantized layer's tensor.
_FILES = {
    "qweight": ("quantize_config.json", "quant_config.json"),  # AutoGPTQ and AutoAWQ
    "weight_scale": ("hf_quant_config.json",),  # ModelOpt
}


def with_separate_settings(config: Any, names: Iterable[str], read: Callable[[str], Any]) -> Any:
    """Return a model's config, with the quantization settings of a side file if it has none.

    `names` are the model's tensors. `read` returns the content of a JSON file in the model's
    folder, or None, or a FormatError, which is then returned. A model with no quantized layer
    causes no reads.
    """
    if not isinstance(config, dict) or settings_in(config):
        return config
    last_parts = {name.rpartition(".")[2] for name in names}
    for file in (file for part, files in _FILES.items() if part in last_parts for file in files):
        if isinstance(content := read(file), FormatError):
            return content
        if isinstance(content, dict) and (settings := _settings(content)):
            return config | {CONFIG_KEYS[0]: settings}
    return config


def _settings(content: dict[str, Any]) -> dict[str, Any] | None:
    """Return a side file's content in the form that config.json would have, if it is known."""
    if isinstance(nested := content.get("quantization"), dict):
        has_weights = nested.get("quant_algo")  # if not, only the KV cache is quantized
        return nested | {"quant_method": "modelopt"} if has_weights else None
    if "quant_method" in content:
        return content
    if "w_bit" in content:
        renamed = {"w_bit": "bits", "q_group_size": "group_size"}
        return {renamed.get(key, key): x for key, x in content.items()} | {"quant_method": "awq"}
    return content | {"quant_method": "gptq"} if "bits" in content else None
