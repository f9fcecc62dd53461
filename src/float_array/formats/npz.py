"""NumPy's npz format: a zip archive of npy files.

Metadata is stored as JSON in the archive's comment, where `np.load` does not see it. Metadata that
is too long for a comment is stored as a member of the archive.
"""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import as_dtype, is_extended
from float_array.errors import DTypeError, FormatError
from float_array.formats import npy
from float_array.formats.flat_writer import write_tensors
from float_array.formats.safetensors import natural_order
from float_array.formats.validation import MAX_HEADER_BYTES, MAX_TENSORS, finish_read
from float_array.formats.zip import Archive, aligned_member, new_member, read_metadata
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.weights.description import Provenance
from float_array.weights.weight_map import WeightMap

_SUFFIX = ".npy"
_METADATA_MARK = b"float_array.metadata:"
_METADATA_MEMBER = "__metadata__.json"
_LONGEST_FIELD = 0xFFFF  # the most bytes in a member's name or the archive's comment

# Other zip-based formats, each recognized by how the name of one of its members ends.
_OTHER_ARCHIVES = {
    ".weights.h5": "a Keras model. Load it with Keras, and save its get_weights() as a tree",
    "/archive_format": "a torch.export program. Load it with torch, and save its state_dict",
    ".data/extern_modules": "a torch package. Load it with torch, and save its state_dict()",
}


def read(archive: Archive) -> WeightMap:
    """Read the header of each member, and return lazy arrays in the archive's order."""
    is_marked = archive.comment.startswith(_METADATA_MARK)
    in_comment = archive.comment.removeprefix(_METADATA_MARK) if is_marked else b"{}"
    metadata = read_metadata(archive, _METADATA_MEMBER, in_comment)
    file, weights, skipped = archive.file, WeightMap(metadata=metadata), []
    for member in archive.members:
        name = member.removesuffix(_SUFFIX)
        if member == _METADATA_MEMBER or member.endswith("/") or member.startswith("__MACOSX/"):
            continue
        if name == member:
            skipped.append((name, "not an npy file"))
        elif isinstance(found := npy.read_array(file, archive.open_member(member), name), str):
            skipped.append((name, found))
        else:
            weights[name] = found[0]
    if skipped and not any(member.endswith(_SUFFIX) for member in archive.members):
        for ending, what in _OTHER_ARCHIVES.items():
            if any(member.endswith(ending) for member in archive.members):
                raise FormatError(f"{file.name} is {what}.")
        raise FormatError(
            f"{file.name} is a zip archive, but neither an npz nor a torch file. "
            "Unzip it, and load the checkpoint inside."
        )
    weights._provenance = Provenance(unverified=tuple(archive.unverified))
    return finish_read(weights, file, skipped + archive.trailing)


class NpzWriter(FileWriter):
    """Writes an npz file. The same arrays and metadata always give the same bytes."""

    def __init__(self, arrays: Mapping[str, BaseFloatArray], metadata: Mapping[str, str]) -> None:
        self._arrays = {name: arrays[name] for name in sorted(arrays, key=natural_order)}
        self._metadata = json.dumps(metadata, sort_keys=True).encode() if metadata else b""
        self.size = sum(array.nbytes for array in arrays.values())
        if len(arrays) >= MAX_TENSORS or len(self._metadata) > MAX_HEADER_BYTES:
            raise FormatError("Too many tensors or too much metadata for npz. Save to a folder.")
        for name, array in arrays.items():
            if is_extended(as_dtype(array.dtype)):
                raise DTypeError(
                    f"{quoted(name)} has dtype {array.dtype}, which npz cannot name, so it would "
                    'come back as raw bytes. Save as safetensors, or cast it to "float32".'
                )
            encoded = (name + _SUFFIX).encode(errors="replace")
            if "\0" in name or len(encoded) > _LONGEST_FIELD or encoded.decode() != name + _SUFFIX:
                raise FormatError(f"A zip archive cannot hold the name {quoted(name)}. Rename it.")

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        @contextmanager
        def open_member(name: str) -> Iterator[IO[bytes]]:
            info = aligned_member(name + _SUFFIX, archive.start_dir)
            with archive.open(info, "w", force_zip64=True) as member:
                member.write(_header(self._arrays[name]))
                yield member

        tensors = [(name, x, partial(open_member, name)) for name, x in self._arrays.items()]
        with zipfile.ZipFile(stream, "w") as archive:
            write_tensors(tensors, advance)
            if len(_METADATA_MARK + self._metadata) > _LONGEST_FIELD:
                archive.writestr(new_member(_METADATA_MEMBER), self._metadata)
            elif self._metadata:
                archive.comment = _METADATA_MARK + self._metadata


def _header(array: BaseFloatArray) -> bytes:
    fields = {"descr": as_dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()
