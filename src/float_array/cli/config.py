"""A model's config.json, kept true to weights whose dtype has changed."""

import json
import os
from pathlib import Path
from typing import Any

from float_array.errors import FormatError
from float_array.kernels.dtypes import DType

_CONFIG = "config.json"
_KEYS = ("dtype", "torch_dtype")  # transformers renamed it, and reads both

# What a model can be built in. With float8 weights, the config's dtype is the one to compute in.
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")


def gather_side_files(paths: dict[str, str], dtype: DType | None, folder: str) -> None:
    """Fill `folder` with links to the side files, and a config that names `dtype` if it must.

    transformers casts what it loads to the config's dtype, which would undo the conversion.
    """
    for name, path in paths.items():
        text = None
        if name == _CONFIG and dtype is not None and dtype.name in _MODEL_DTYPES:
            text = _retyped(path, dtype.name)
        if text is None:
            os.symlink(path, os.path.join(folder, name))
        else:
            Path(folder, name).write_text(text)


def _retyped(path: str, dtype: str) -> str | None:
    """None if the config needs no change."""
    changed = False

    def retype(section: Any) -> None:
        nonlocal changed
        for key, value in section.items() if isinstance(section, dict) else ():
            if key in _KEYS and value in _MODEL_DTYPES and value != dtype:
                section[key], changed = dtype, True
            elif key != "quantization_config":  # a model of several parts has a config for each
                retype(value)

    try:
        config = json.loads(Path(path).read_bytes())
        retype(config)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{path} is not valid JSON ({error}), so its dtype cannot be changed. "
            "Mend it, or convert the weights file alone."
        ) from None
    return json.dumps(config, indent=2) + "\n" if changed else None
