"""Which format a file has, going by its content."""

import re
import stat
from collections.abc import Callable
from importlib import import_module

from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.formats import safetensors
from float_array.checkpoints.formats.limits import most_unpacked
from float_array.checkpoints.formats.problems import over_limit
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError

Reader = Callable[[OpenFile], WeightMap]


def _later(module: str, function: str = "read") -> Reader:
    """A reader that is imported on first use, to keep `import float_array` quick."""
    return lambda file: getattr(import_module(f"{__package__}.{module}"), function)(file)


def _read_zip(file: OpenFile) -> WeightMap:
    from float_array.checkpoints.formats import npz, torch, zips

    archive = zips.Archive(file)
    for member in archive.members:
        folder, _, name = member.partition("/")
        if name == "data.pkl":
            return torch.read_zip(archive, folder)
    return npz.read(archive)


# How each format starts. safetensors goes first: it starts with a length, which may spell anything.
_READERS: dict[bytes, Reader] = {
    rb".{4}\0{4}\s*\{": safetensors.read,
    rb"PK(\x03\x04|\x05\x06)": _read_zip,
    rb"\x93NUMPY": _later("npy"),
    rb"GGUF": _later("gguf"),
    rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _later("torch", "read_legacy"),
}

# What often stands in a checkpoint's place, and the way out.
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` beside it",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, not the weights. Download the raw file instead",
    rb"\x89HDF\r\n": "an HDF5 file. Open it with h5py, and pass its datasets to chunked()",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY": "compressed as a whole. Unpack it first",
    rb"\x80[\x02-\x05](\x95|(?!..\0{4}))": "a plain pickle. Save its arrays with np.savez",
}


def reader_of(file: OpenFile) -> Reader | None:
    """None if the file starts as no format does. Refuses what is plainly something else."""
    if not stat.S_ISREG(file.descriptor.status.st_mode):
        raise FormatError(f"{file.name} is not a regular file. Copy its content to one first.")
    start = file.read(0, min(file.size, 64))
    for pattern, reader in _READERS.items():
        if re.match(pattern, start, re.DOTALL):
            return reader
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(f"{file.name} is {what}.")
    return None


def read_file(file: OpenFile) -> WeightMap:
    """The tensors of one file."""
    reader = reader_of(file)
    if reader is None and any(file.read(0, min(file.size, 8))[4:]):
        raise FormatError(
            f"{file.name} is not a safetensors, torch, npz, npy or GGUF file, or its start is "
            "damaged. Check the path, or download it again."
        )
    # What starts with a small number is taken for safetensors, whose reader says what is amiss.
    weights = (reader or safetensors.read)(file)
    if weights.nbytes > (limit := most_unpacked(file.size)):
        raise over_limit(file, f"bytes of tensors for a file of {file.size:,}", limit)
    return weights
