"""The table of file formats, and the detection of a file's format.

To add a format, write a module with its reader, and add a row to `FORMATS`.
"""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from float_array.arrays.base import BaseFloatArray
from float_array.errors import FormatError
from float_array.formats import safetensors
from float_array.storage.file import RandomAccessFile
from float_array.storage.writable import FileWriter
from float_array.weights.weight_map import WeightMap


class Format(NamedTuple):
    """One file format: how to recognize it, read it and write it.

    Attributes:
        suffixes: The file name suffixes that select this format for a save, and that identify
            weight files in a folder. How a file is read depends only on its content.
        start: A regular expression that matches the start of the file's first 512 bytes.
        read: Returns a file's tensors as lazy arrays. It reads only headers.
        write: Returns a writer for the given arrays and metadata. None if the format is read-only.
        shards: Whether a save can be split into shards, and written by an executor.
        is_replaced_atomically: Whether the format's own library replaces a file atomically. Only
            then is a file memory-mapped by default, because truncating a mapped file is unsafe.
        read_at: Replaces `read` for a format that refers to other checkpoints, as a delta does. It
            is also given the file's location, and functions that open those checkpoints.
    """

    name: str
    suffixes: tuple[str, ...]
    start: bytes
    read: Callable[[RandomAccessFile], WeightMap]
    write: Callable[[Mapping[str, BaseFloatArray], Mapping[str, str]], FileWriter] | None = None
    shards: bool = False
    is_replaced_atomically: bool = False
    read_at: Callable[..., WeightMap] | None = None


def _lazy_import(module: str, function: str = "read") -> Callable[..., Any]:
    """Return a wrapper that imports a function on first use, to keep `import float_array` fast."""
    return lambda *arguments: getattr(import_module(module), function)(*arguments)


def _read_zip(file: RandomAccessFile) -> WeightMap:
    from float_array.formats import npz, zip
    from float_array.formats.torch import reader

    archive = zip.Archive(file)
    folder = reader.pickle_folder(archive)
    return npz.read(archive) if folder is None else reader.read_zip(archive, folder)


def _reject_delta(file: RandomAccessFile) -> WeightMap:
    raise FormatError(
        f"{file.name} is a delta, but full weights are needed here. To load a delta, pass its "
        "version's folder, with the other versions of its channel next to that folder."
    )


# The first row is the default format of a save. safetensors must also be matched first, because it
# starts with a length, whose bytes may look like the magic number of another format.
FORMATS = [
    Format(
        "safetensors",
        (".safetensors",),
        rb".{4}\0{4}\s*\{",
        safetensors.read,
        safetensors.plan,
        shards=True,
        is_replaced_atomically=True,
    ),
    Format(
        "torch",
        (".bin", ".pt", ".pth", ".ckpt"),
        # The legacy format, in any pickle protocol. A file from torch 1.6 on matches the npz row.
        rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L?\n",
        _lazy_import("float_array.formats.torch.reader", "read_legacy"),
        _lazy_import("float_array.formats.torch.writer", "TorchWriter"),
    ),
    Format(
        "torch distributed",
        (),
        rb"\x80.{,64}torch\.distributed\.checkpoint",
        _lazy_import("float_array.formats.torch.dcp"),
    ),
    Format(
        "npz",
        (".npz",),
        rb"PK(\x03\x04|\x05\x06)",
        _read_zip,
        _lazy_import("float_array.formats.npz", "NpzWriter"),
    ),
    # No suffix is listed, because the npy files in a model folder are rarely its weights.
    Format("npy", (), rb"\x93NUMPY", _lazy_import("float_array.formats.npy")),
    Format("GGUF", (".gguf",), rb"GGUF", _lazy_import("float_array.formats.gguf")),
    Format(
        "delta",
        (".delta",),
        rb"FA-DELTA",
        _reject_delta,
        read_at=_lazy_import("float_array.formats.delta"),
    ),
]

# Files that are often mistaken for a checkpoint, and the advice for each.
_NOT_CHECKPOINTS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` first",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, not the weights. Download the raw file instead",
    rb"\x89HDF\r\n": "an HDF5 file. Open it with h5py or Keras, and pass its datasets to chunked()",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY|\x04\x22M\x18|x[\x01^\x9c\xda](?!..\0{4})": (
        "compressed as a whole. Unpack it first"
    ),
    rb"(?:.{257}ustar|7z\xbc\xaf|Rar!)": "a tar, 7z or RAR archive. Unpack it first",
    rb"\x80[\x02-\x05](\x95|(?!..\0{4}))|\([dl]p\d\n|[}\]]q[\0\1][(XU]": (
        "a plain pickle. Save its arrays with np.savez"
    ),
}

# Unsupported formats, and the library that reads each. Several have no magic number, and are
# recognized by their first fields. A TensorFlow checkpoint index has its magic number at the end.
_UNSUPPORTED_FORMATS = {
    rb"\x08\x01\x12[\x80-\xff]*.\x0a[\x80-\xff]*.[\x0a\x12]": (
        "a TensorFlow SavedModel",
        "TensorFlow",
    ),
    rb"(?!.{4}\0{4})\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": ("an ONNX model", "onnx"),
    rb".{4}ORTM": ("an ONNX Runtime model", "onnxruntime"),
    rb"\x0a[\x80-\xff]*.\x0a.[\w./-]+\x12.[A-Z]": ("a TensorFlow graph", "TensorFlow"),
    rb".*\x57\xfb\x80\x8b\x24\x75\x47\xdb\Z": ("a TensorFlow checkpoint", "TensorFlow"),
    rb".{4}TFL3": ("a TensorFlow Lite model", "LiteRT"),
    rb".{4}ET\d\d": ("an ExecuTorch program", "ExecuTorch"),
    rb"(?!.{4}\0{4})([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)\w": ("a flax msgpack file", "flax"),
    rb"lmgg|fmgg|tjgg|algg": ("a GGML file, from before GGUF", "ggml"),
    rb"\x12\x01\0{14}": ("an MXNet file", "MXNet"),
    rb"MATLAB \d": ("a MATLAB file", "SciPy or h5py"),
    rb"PAR1|ARROW1": ("a Parquet or Arrow file", "pyarrow"),
}
_TENSORFLOW_DATA = r".*\.data-\d{5}-of-\d{5}"  # raw values, recognized only by the file name


def suffixes() -> tuple[str, ...]:
    """Return the file name suffixes of all the formats."""
    return tuple(suffix for row in FORMATS for suffix in row.suffixes)


def written_suffixes() -> str:
    """Return the suffixes of the writable formats, as a phrase for use in a message."""
    return _one_of([suffix for row in FORMATS if row.write for suffix in row.suffixes])


def _one_of(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


def writable_format_for(name: str) -> Format | None:
    """Return the writable format that has the suffix of the file name, or None."""
    return next((row for row in FORMATS if row.write and name.lower().endswith(row.suffixes)), None)


def format_of(file: RandomAccessFile) -> Format | None:
    """Detect a file's format from its first bytes. Return None if they are not recognized.

    Raises:
        FormatError: If the file is recognized as something unsupported, such as an ONNX model.
    """
    start = file.head(512)
    for row in FORMATS:
        if re.match(row.start, start, re.DOTALL):
            return row
    for pattern, what in _NOT_CHECKPOINTS.items():
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(f"{file.name} is {what}.")
    ends = start + file.read(max(0, file.size - 8), min(file.size, 8))
    found = [x for pattern, x in _UNSUPPORTED_FORMATS.items() if re.match(pattern, ends, re.DOTALL)]
    if re.fullmatch(_TENSORFLOW_DATA, file.path):
        found = [("the data of a TensorFlow checkpoint", "TensorFlow")]
    for what, library in found:
        raise FormatError(
            f"{file.name} is {what}, which is not a supported format. Open it with {library}, "
            "and pass its arrays to save()."
        )
    return None


def read_file(file: RandomAccessFile) -> WeightMap:
    """Return the tensors of one file of any supported format, as lazy arrays."""
    found = format_of(file)
    if found is None and any(file.head(8)[4:]):
        raise FormatError(
            f"{file.name} is not a {_one_of([row.name for row in FORMATS])} file, or its start is "
            "damaged. Check the path, or download it again."
        )
    # A file that starts with a small length is probably safetensors. That reader reports the fault.
    found = found or FORMATS[0]
    if found.is_replaced_atomically:
        file.allow_mapping()
    return found.read(file)
