"""What a path given to `save` means."""

import math
import operator
import os
import re
from typing import NamedTuple

from float_array._runtime.text import printable
from float_array.checkpoints import hub
from float_array.checkpoints.folders import MODEL_FILE
from float_array.checkpoints.index import INDEX_SUFFIX
from float_array.errors import FormatError

_READ_ONLY = (".pt", ".pth", ".bin", ".ckpt", ".gguf", ".npy", ".h5", ".onnx", ".pkl")
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


class Destination(NamedTuple):
    folder: str  # absolute, since the save may outlive the working directory
    name: str  # of the single file, after which any shards and index are named
    is_model_folder: bool = False
    needs_index: bool = False

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def is_npz(self) -> bool:
        return self.name.lower().endswith(".npz")

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Destination":
        if hub.is_hub(path):
            raise FormatError(f"{printable(str(path))} can only be read. Save to a local folder.")
        text = os.path.expanduser(path)
        if not text:
            raise FileNotFoundError("The path to save to is empty. Name a file or a folder.")
        folder, name = os.path.split(text)
        if name and not os.path.isdir(text):
            single = name.removesuffix(INDEX_SUFFIX)
            if single.lower().endswith(_READ_ONLY):
                raise FormatError(
                    f"{printable(text)} names a format that cannot be written. "
                    "End the name in .safetensors or .npz, or name a folder."
                )
            file = cls(os.path.realpath(folder), single, needs_index=single != name)
            if file.needs_index or file.is_npz or ".safetensors" in name.lower():
                return file
            if os.path.exists(text) or os.path.exists(text + INDEX_SUFFIX):
                return file
        return cls(os.path.realpath(text), MODEL_FILE, is_model_folder=True)


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "5GB" (powers of 1000) or "2GiB" (of 1024)."""
    count: float = 0
    if not isinstance(size, str):
        count = size if isinstance(size, float) else operator.index(size)
    elif match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?))?B?\s*", size.upper()):
        count = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""]
    if not 1 <= count < math.inf:
        raise ValueError(f'{size!r} is not a size. Give a number of bytes, or text such as "5GB".')
    return round(count)
