"""A reader for `torch.save` files that needs no torch. A file holds a pickle and its storages."""

import io
import re

from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.formats.torch.safe_unpickle import Persistent, read_pickle
from float_array.formats.torch.state_dict import Unpickled, weights_from_pickle
from float_array.formats.torch.tensors import ArrayBuilder, storage_of
from float_array.formats.validation import (
    MAX_PICKLE_BYTES,
    Cursor,
    corrupt,
    over_limit,
    trailing_data,
    truncated,
)
from float_array.formats.zip import Archive, read_metadata
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.weight_map import WeightMap

METADATA_MEMBER = ".float_array.metadata"  # torch.load ignores this zip member

_LEGACY_VERSION = 1001
_STANDARD_MEMBERS = r"(data\.pkl|data/.*|version|byteorder|\..*)"


def pickle_folder(archive: Archive) -> str | None:
    """Return the folder in a zip archive that holds data.pkl, or None if it is no torch file."""
    parts = (member.partition("/") for member in archive.members)
    return next((folder for folder, _, name in parts if name == "data.pkl"), None)


def read_zip(archive: Archive, folder: str) -> WeightMap:
    """Read the zip format of torch 1.6 and later. `folder` holds the pickle and the storages."""
    standard = re.compile(rf"{re.escape(folder)}/{_STANDARD_MEMBERS}|.*/|__MACOSX/.*")
    others = [("", f"the member {quoted(m)}") for m in archive.members if not standard.fullmatch(m)]
    pickle = read_zip_pickle(archive, folder)
    weights = weights_from_pickle(archive.file, pickle, others + archive.trailing)
    weights.metadata = read_metadata(archive, f"{folder}/{METADATA_MEMBER}") | weights.metadata
    weights._provenance = weights._provenance._replace(unverified=tuple(archive.unverified))
    return weights


def read_zip_pickle(archive: Archive, folder: str) -> Unpickled:
    """Parse the pickle of a torch zip archive, without running any code or reading any tensor."""
    file, pickle = archive.file, archive.open_member(f"{folder}/data.pkl")
    if f"{folder}/constants.pkl" in archive.members:
        raise FormatError(
            f"{file.name} is a TorchScript module, and loading it would run its code. "
            "Load it with torch.jit.load if you trust it, and save its state_dict()."
        )
    # torch does not compress, and other tools shrink a real pickle far less than 16 times.
    if pickle.size > (limit := min(MAX_PICKLE_BYTES, 16 * file.size)):
        raise over_limit(file, "bytes in its pickle", limit)
    root, _ = read_pickle(file, io.BytesIO(archive.content(f"{folder}/data.pkl")))
    member = f"{folder}/byteorder"
    order = archive.open_member(member).head(8) if member in archive.members else b"little"
    if order not in (b"little", b"big"):
        raise corrupt(file, "its byte order is neither little nor big")
    arrays = ArrayBuilder(
        file, lambda key: archive.open_member(f"{folder}/data/{key[:200]}"), order == b"big"
    )
    return Unpickled(root, arrays, min(pickle.size, file.size))


def read_legacy(file: RandomAccessFile) -> WeightMap:
    """Read the format that torch wrote before version 1.6.

    The file holds five pickles, followed by the storages. The fourth pickle is the checkpoint, and
    the fifth is the list of the storages' keys.
    """
    cursor = Cursor(file, "its pickles", MAX_PICKLE_BYTES)
    _, version, _ = (read_pickle(file, cursor)[0] for _ in range(3))
    if version != _LEGACY_VERSION:
        raise corrupt(file, f"it does not have version {_LEGACY_VERSION} of torch's format")
    root, references = read_pickle(file, cursor)
    keys, _ = read_pickle(file, cursor)
    storages, end = _find_storages(file, references, keys, cursor.tell())

    def storage_by_key(key: str) -> RandomAccessFile:
        if key not in storages:
            raise corrupt(file, f"the storage {quoted(key)} is missing")
        return storages[key]

    # The storages of this format are little-endian, whichever machine wrote them.
    arrays = ArrayBuilder(file, storage_by_key, big_endian=False)
    pickle = Unpickled(root, arrays, cursor.tell())
    return weights_from_pickle(file, pickle, trailing_data(file, end))


def _find_storages(
    file: RandomAccessFile, references: list[Persistent], keys: object, position: int
) -> tuple[dict[str, RandomAccessFile], int]:
    """Return the storages of a legacy torch file by key, and the offset at which the last ends.

    Each storage is an element count followed by the elements. Only the pickle has their dtype.
    """
    itemsizes: dict[str, int] = {}
    for reference in references:
        match reference.id:
            case ("storage", *_):  # other references hold the source code of modules
                storage = storage_of(file, reference)
                itemsizes.setdefault(storage.key, storage.dtype.itemsize)
    if type(keys) is not list or not all(type(key) is str and key in itemsizes for key in keys):
        raise corrupt(file, "its list of storages does not match its tensors")
    storages: dict[str, RandomAccessFile] = {}
    for key in keys:
        start, size = position + 8, 0
        if start <= file.size:
            size = int.from_bytes(file.read(position, 8), "little") * itemsizes[key]
        if (position := start + size) > file.size:
            raise truncated(file, f"the storage {quoted(key)}", position)
        storages[key] = FileSlice(file, start, size)
    return storages, position
