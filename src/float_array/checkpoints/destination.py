"""What a path given to `save` means."""

import math
import operator
import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from float_array._runtime.text import printable
from float_array.checkpoints import hub
from float_array.checkpoints.folders import MODEL_FILE, index_names, single_name
from float_array.checkpoints.formats.table import FORMATS, written_as, written_suffixes
from float_array.errors import FormatError

# The suffixes of other formats. Nobody means a folder, or safetensors, by one of them.
FOREIGN = re.compile(
    r"\.(pt[hle2]?|bin|ckpt|jit|distcp|gguf|ggml|npy|h5|hdf5?|keras|pb|tflite|onnx|ort|msgpack|flax"
    r"|pkl|pickle|joblib|ot|mlmodel|mlpackage|engine|pdparams|nemo|dduf|zarr|mat|parquet|arrow"
    r"|json|csv|txt|zip|tar|tgz|gz|bz2|xz|zst)$",
    re.IGNORECASE,
)
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def local_path(path: str | os.PathLike[str]) -> str:
    """`path` on this machine. Raises FormatError for the URL of any other place."""
    text = os.path.expanduser(path)
    if match := re.match(r"file://(localhost)?(?=/)", text):
        return unquote(text[match.end() :])
    # pathlib makes one slash of the two.
    match = re.match(r"([a-zA-Z][\w+.:-]+):/(/?)", text)
    if match and (match[2] or not os.path.isdir(f"{match[1]}:")):
        # The rest of a URL may hold a password or a signature.
        raise FormatError(
            f"{match[1]}:// is no place that can be read or saved to. Use a local path, and copy "
            "the files. The hub can be read, by a string: hf://owner/name."
        )
    return text


class Destination(NamedTuple):
    folder: str  # absolute, since the save may outlive the working directory
    name: str  # of the single file, after which any shards and index are named
    is_model_folder: bool = False
    index_name: str | None = None  # if there must be one even for a single shard

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def target(self) -> str:
        """The file to replace: through any symlink, but not through one into the hub's cache."""
        real = os.path.realpath(self.path)
        return self.path if hub.in_cache(real) else real

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Destination":
        if hub.is_hub(path):
            raise FormatError(
                f"{printable(str(path))} can only be read. Save to a local folder, and send that "
                "with `hf upload`."
            )
        destination = cls._named(local_path(path))
        hub.refuse_cache(destination.path)
        return destination

    @classmethod
    def _named(cls, text: str) -> "Destination":
        if not text:
            raise FileNotFoundError("The path to save to is empty. Name a file or a folder.")
        folder, name = os.path.split(text)
        if name and not os.path.isdir(text):
            single = single_name(name)
            if FOREIGN.search(single) and not written_as(single):
                raise FormatError(
                    f"{printable(text)} names a format that cannot be written. "
                    f"End the name in {written_suffixes()}, or in / for a folder."
                )
            file = cls(
                os.path.realpath(folder), single, index_name=None if single == name else name
            )
            if file.index_name or written_as(name) or FORMATS[0].suffixes[0] in name.lower():
                return file
            if any(map(os.path.exists, [text, *index_names(text)])):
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
