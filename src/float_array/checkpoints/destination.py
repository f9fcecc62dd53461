"""What a path given to `save` means."""

import math
import operator
import os
import re
from collections.abc import Iterable
from typing import IO, NamedTuple

from float_array._runtime.messages import printable
from float_array.checkpoints.hf_filenames import MODEL_FILE, index_names, single_name
from float_array.checkpoints.runs import CheckedStore, with_checksums
from float_array.errors import FormatError
from float_array.formats.registry import FORMATS, written_as, written_suffixes
from float_array.storage.fileobj import StreamStore
from float_array.storage.local_store import LOCAL
from float_array.storage.registry import locate
from float_array.storage.remote.options import Options
from float_array.storage.store import Location, Store

# The suffixes of other formats. Nobody means a folder, or safetensors, by one of them.
FOREIGN = re.compile(
    r"\.(pt[hle2]?|bin|ckpt|jit|distcp|gguf|ggml|npy|h5|hdf5?|keras|pb|tflite|onnx|ort|msgpack|flax"
    r"|pkl|pickle|joblib|ot|mlmodel|mlpackage|engine|pdparams|nemo|dduf|zarr|mat|parquet|arrow"
    r"|json|csv|txt|zip|tar|tgz|gz|bz2|xz|zst)$",
    re.IGNORECASE,
)
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


class Destination(NamedTuple):
    folder: str  # absolute, since the save may outlive the working directory
    name: str  # of the single file, after which any shards and index are named
    is_model_folder: bool = False
    index_name: str | None = None  # if there must be one even for a single shard
    store: Store = LOCAL
    options: Options | None = None  # the `storage_options` of its user

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def place(self) -> Location:
        return Location(self.store, self.path)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str] | IO[bytes], options: Options | None = None
    ) -> "Destination":
        if not isinstance(path, str | bytes | os.PathLike):
            return cls("", MODEL_FILE, store=StreamStore(path))
        store, text = locate(path, options)
        store.transaction(text)  # one that can only be read says so before it is asked anything
        destination = cls._named(store, text)._replace(store=store, options=options)
        store.target(destination.path)
        refuse_published(destination)
        return destination

    @classmethod
    def _named(cls, store: Store, text: str) -> "Destination":
        if not text:
            raise FileNotFoundError("The path to save to is empty. Name a file or a folder.")
        folder, name = os.path.split(text)
        if name and not store.seems_folder(text):
            single = single_name(name)
            if FOREIGN.search(single) and not written_as(single):
                raise FormatError(
                    f"{printable(text)} names a format that cannot be written. "
                    f"End the name in {written_suffixes()}, or in / for a folder."
                )
            file = cls(store.real(folder), single, index_name=None if single == name else name)
            if file.index_name or written_as(name) or FORMATS[0].suffixes[0] in name.lower():
                return file
            seen = store.cached_listing(text)
            taken = any(Location(seen, there).exists() for there in [text, *index_names(text)])
            if taken and not seen.seems_folder(text):  # which another save may have just made
                return file
        return cls(store.real(text), MODEL_FILE, is_model_folder=True)


def refuse_published(destination: Destination, side_files: Iterable[str] = ()) -> None:
    """A version's manifest would call the new weights damaged, and deltas may rest on the old."""
    folder = with_checksums(Location(destination.store, os.path.join(destination.folder, "")))
    if not isinstance(folder.store, CheckedStore):
        return
    names = {destination.name, *(os.path.relpath(x, destination.folder) for x in side_files)}
    published = {name for file in folder.store.manifest.files for name in (file, single_name(file))}
    if destination.is_model_folder or names & published:
        raise FormatError(
            f"{printable(destination.folder)} is a published version of a run, which cannot be "
            "changed. Save to another folder, or roll the channel back and publish it again."
        )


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
