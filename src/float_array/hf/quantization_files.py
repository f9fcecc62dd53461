"""Finds quantization settings that a release stores in a side file, and not in config.json."""

from collections.abc import Callable, Iterable
from typing import Any

from float_array.errors import FormatError
from float_array.hf.quantization import MISTRAL_CONFIG, settings_in_file

# The files that may have the settings, by the last part of the name of a quantized layer's tensor.
_FILES = {
    "qweight": ("quantize_config.json", "quant_config.json"),  # AutoGPTQ and AutoAWQ
    "weight_scale": ("hf_quant_config.json", MISTRAL_CONFIG),  # ModelOpt and compressed-tensors
    "qscale_weight": (MISTRAL_CONFIG,),
}


def find_quantization_file(
    names: Iterable[str], read: Callable[[str], Any]
) -> tuple[str, Any] | None:
    """Return the name and the contents of the side file with a model's quantization settings.

    `names` are the model's tensors. `read` returns the contents of a JSON file in the model's
    folder, or None, or a FormatError, which then takes the place of the contents. A model with no
    quantized layer causes no reads.
    """
    last_parts = {name.rpartition(".")[2] for name in names}
    files = (file for part, files in _FILES.items() if part in last_parts for file in files)
    for file in dict.fromkeys(files):
        if isinstance(content := read(file), FormatError) or settings_in_file(content):
            return file, content
    return None
