"""Interpreting the `path` and `max_shard_size` arguments of `save`."""

import math
import operator
import os
import re
from collections.abc import Iterable
from typing import IO, NamedTuple

from float_array._runtime.messages import printable
from float_array.checkpoints.filenames import MODEL_FILE, index_names, unsharded_name
from float_array.checkpoints.runs import CheckedStore, with_checksums
from float_array.errors import FormatError
from float_array.formats.registry import FORMATS, writable_format_for, written_suffixes
from float_array.storage.fileobj import StreamStore
from float_array.storage.local_store import LOCAL
from float_array.storage.registry import locate
from float_array.storage.remote.obstore_client import Options
from float_array.storage.store import Location, Store, join_path, name_inside

# Suffixes of other file formats. A path that ends in one is never taken for a model folder.
_OTHER_FORMAT = re.compile(
    r"\.(pt[hle2]?|bin|ckpt|jit|distcp|gguf|ggml|npy|h5|hdf5?|keras|pb|tflite|onnx|ort|msgpack|flax"
    r"|pkl|pickle|joblib|ot|mlmodel|mlpackage|engine|pdparams|nemo|dduf|zarr|mat|parquet|arrow"
    r"|json|csv|txt|zip|tar|tgz|gz|bz2|xz|zst)$",
    re.IGNORECASE,
)
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


class Destination(NamedTuple):
    """Where a save writes: a folder in a store, and the name of the weights file in that folder."""

    folder: str  # absolute, since the working directory may change during a background save
    name: str  # of the unsharded file. The names of shards and their index are derived from it
    is_model_folder: bool = False
    index_name: str | None = None  # set if an index is required even for a single shard
    store: Store = LOCAL
    options: Options | None = None  # the caller's `storage_options`

    @property
    def path(self) -> str:
        return join_path(self.folder, self.name)

    @property
    def queue_key(self) -> str:
        """A string that is equal for all paths to the same file, even if the disk ignores case."""
        return self.store.real(self.path).casefold()

    @property
    def location(self) -> Location:
        return Location(self.store, self.path)

    @property
    def folder_location(self) -> Location:
        return Location(self.store, self.folder)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str] | IO[bytes], options: Options | None = None
    ) -> "Destination":
        """Return the `Destination` for a path, URL or file object that was passed to `save`.

        Raises FormatError if a save cannot write there.
        """
        if not isinstance(path, str | bytes | os.PathLike):
            return cls("", MODEL_FILE, store=StreamStore(path))
        store, text = locate(path, options)
        store.transaction(text)  # a read-only store raises here, before any request is sent
        destination = cls._classify(store, text)._replace(store=store, options=options)
        store.target(destination.path)
        refuse_published(destination)
        return destination

    @classmethod
    def _classify(cls, store: Store, text: str) -> "Destination":
        """Return the `Destination` for the path `text`: a file, a shard index or a model folder."""
        if not text:
            raise FileNotFoundError("The path to save to is empty. Name a file or a folder.")
        folder, name = os.path.split(text)
        if name and not store.seems_folder(text):
            single = unsharded_name(name)
            if _OTHER_FORMAT.search(single) and not writable_format_for(single):
                raise FormatError(
                    f"{printable(text)} names a format that cannot be written. "
                    f"End the name in {written_suffixes()}, or in / for a folder."
                )
            file = cls(store.real(folder), single, index_name=None if single == name else name)
            names_safetensors = FORMATS[0].suffixes[0] in name.lower()  # as in "a.safetensors.tmp"
            if file.index_name or writable_format_for(name) or names_safetensors:
                return file
            listing = store.cached_listing(text)
            exists = any(Location(listing, x).exists() for x in [text, *index_names(text)])
            # Ask again, because another save may have just made a folder of this name.
            if exists and not listing.seems_folder(text):
                return file
        return cls(store.real(text), MODEL_FILE, is_model_folder=True)


def refuse_published(destination: Destination, side_files: Iterable[str] = ()) -> None:
    """Raise FormatError if a save would overwrite files of a version that a channel published.

    The new files would fail the checksums in the version's manifest, and later deltas may depend on
    the old weights.
    """
    folder = with_checksums(destination.folder_location.child(""))
    if not isinstance(folder.store, CheckedStore):
        return
    names = {destination.name, *(name_inside(destination.folder, x) for x in side_files)}
    files = folder.store.manifest.files
    published = {*files, *map(unsharded_name, files)}
    if destination.is_model_folder or names & published:
        raise FormatError(
            f"{printable(destination.folder)} is a published version of a run, which cannot be "
            "changed. Save to another folder, or roll the channel back and publish it again."
        )


def parse_size(size: int | float | str) -> int:
    """Return a size in bytes, given a number or text such as "5GB" (decimal) or "2GiB" (binary)."""
    count: float = 0
    if not isinstance(size, str):
        count = size if isinstance(size, float) else operator.index(size)
    elif match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?))?B?\s*", size.upper()):
        count = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""]
    if not 1 <= count < math.inf:
        raise ValueError(f'{size!r} is not a size. Give a number of bytes, or text such as "5GB".')
    return round(count)
