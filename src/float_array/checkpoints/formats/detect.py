"""Which format a file has, going by its content."""

import stat

from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.formats import safetensors
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError


def first_bytes(file: OpenFile) -> bytes:
    """Enough to tell a format by. Refuses what often stands in a checkpoint's place."""
    if not stat.S_ISREG(file.descriptor.status.st_mode):
        raise FormatError(f"{file.name} is not a regular file. Copy its content to one first.")
    start = bytes(file.read(0, min(file.size, 64)))
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(
            f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull` beside it."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise FormatError(
            f"{file.name} is a web page, not the weights. Download the raw file instead."
        )
    return start


def read_file(file: OpenFile) -> WeightMap:
    """The tensors of one file."""
    first_bytes(file)
    return safetensors.read(file)
