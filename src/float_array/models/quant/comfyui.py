"""ComfyUI's float8 layers, which have one scale each.

ComfyUI's NVFP4 and MXFP8 layers have the tensor names and shapes of ModelOpt's, but their scales
are stored in another order. Only a marker tensor or the file's metadata tells them apart.
"""

import json
from collections.abc import Iterator
from typing import Any

from float_array._runtime.messages import quoted
from float_array.base.dtypes import is_floating
from float_array.errors import FormatError
from float_array.hf.config import Config
from float_array.hf.quantization import METADATA_KEY
from float_array.models.quant.affine import Scaling, TensorNames, affine_layer, is_float8
from float_array.models.quant.layer import Layer, section, unsupported
from float_array.weights.weight_map import WeightMap

_MAX_MARKER_BYTES = 1 << 16


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the float8 layers, and raise DTypeError if a layer has another of ComfyUI's formats."""
    described = _parsed(weights.metadata.get(METADATA_KEY, "{}"), METADATA_KEY)
    for module, entry in section(described, "layers").items():
        _require_float8(module, entry)
    is_marked = any(name.endswith("scaled_fp8") for name in weights)
    for name in weights:
        start = name.removesuffix("weight")
        if start == name or not (start == "" or start.endswith(".")):
            continue
        marker, scales = f"{start}comfy_quant", f"{start}scale_weight"
        if marker in weights:
            scales = f"{name}_scale"
            # A float8 weight with one scale needs no marker read, which is slow for a remote file.
            if not (is_float8(weights[name]) and scales in weights and weights[scales].size == 1):
                text = weights[marker].reshape(-1)[:_MAX_MARKER_BYTES].data().tobytes()
                _require_float8(name, _parsed(text, marker))
        # In a file that is marked as scaled, a scale also applies to a weight of a wider dtype.
        is_scaled = is_float8(weights[name]) or (is_marked and is_floating(weights[name].dtype))
        if is_scaled and scales in weights and weights[scales].size == 1:
            yield affine_layer(weights, name, TensorNames(name, scales), [Scaling()], "ComfyUI")


def _parsed(text: Any, name: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise FormatError(f"{quoted(name)} is not valid JSON. Download the model again.") from None


def _require_float8(layer: str, entry: Any) -> None:
    kind = str(entry.get("format") if isinstance(entry, dict) else entry)
    if not kind.startswith("float8"):
        raise unsupported(f"{kind} (ComfyUI)", f"{quoted(layer)} is not in a float8 format")
