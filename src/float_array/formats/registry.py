"""The table of formats, and which of them a file has. A new format is one file and one row."""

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
    name: str
    suffixes: tuple[str, ...]  # by which it is picked in a folder, and for a save
    start: bytes  # a pattern for its first 512 bytes. Content alone decides how a file is read
    read: Callable[[RandomAccessFile], WeightMap]  # reads only headers
    write: Callable[[Mapping[str, BaseFloatArray], Mapping[str, str]], FileWriter] | None = None
    shards: bool = False  # whether a save may be split, and written by an executor
    is_replaced_atomically: bool = False  # by its own library. If not, a mapping could be truncated
    # For one that builds on other checkpoints: it also gets its place, and ways to open those.
    read_at: Callable[..., WeightMap] | None = None


def _later(module: str, function: str = "read") -> Callable[..., Any]:
    """A function that is imported on first use, to keep `import float_array` quick."""
    return lambda *arguments: getattr(import_module(module), function)(*arguments)


def _read_zip(file: RandomAccessFile) -> WeightMap:
    from float_array.formats import npz, zip
    from float_array.formats.torch import reader

    archive = zip.Archive(file)
    folder = reader.pickle_folder(archive)
    return npz.read(archive) if folder is None else reader.read_zip(archive, folder)


def _read_alone(file: RandomAccessFile) -> WeightMap:
    raise FormatError(
        f"{file.name} is a delta, and whole weights are needed here. Load a delta by its folder, "
        "beside the other versions of its channel."
    )


# The first is what a save writes unless a suffix says otherwise. It must also be tested first:
# it starts with a length, which may spell anything.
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
        # From and before pickle's protocol 2. Since 1.6 it is a zip, which starts as npz does.
        rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L?\n",
        _later("float_array.formats.torch.reader", "read_legacy"),
        _later("float_array.formats.torch.writer", "TorchWriter"),
    ),
    Format(
        "torch distributed",
        (),
        rb"\x80.{,64}torch\.distributed\.checkpoint",
        _later("float_array.formats.torch.dcp"),
    ),
    Format(
        "npz",
        (".npz",),
        rb"PK(\x03\x04|\x05\x06)",
        _read_zip,
        _later("float_array.formats.npz", "NpzWriter"),
    ),
    # With no suffix, since the npy files in a model's folder are seldom its weights.
    Format("npy", (), rb"\x93NUMPY", _later("float_array.formats.npy")),
    Format("GGUF", (".gguf",), rb"GGUF", _later("float_array.formats.gguf")),
    Format(
        "delta",
        (".delta",),
        rb"FA-DELTA",
        _read_alone,
        read_at=_later("float_array.formats.delta.file"),
    ),
]

# What often stands in a checkpoint's place, and the way out.
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` beside it",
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

# Formats that we do not read, and the library that does. Several have no mark of their own, and
# are known by their first fields. TensorFlow's index has its mark at the end.
_FOREIGN = {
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
_TENSORFLOW_DATA = r".*\.data-\d{5}-of-\d{5}"  # raw values, with no mark at all


def suffixes() -> tuple[str, ...]:
    return tuple(suffix for row in FORMATS for suffix in row.suffixes)


def written_suffixes() -> str:
    """For a message."""
    return _one_of([suffix for row in FORMATS if row.write for suffix in row.suffixes])


def _one_of(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


def written_as(name: str) -> Format | None:
    """The format that can be written, and has the suffix of `name`."""
    return next((row for row in FORMATS if row.write and name.lower().endswith(row.suffixes)), None)


def format_of(file: RandomAccessFile) -> Format | None:
    """None if the file starts as no format does. Refuses what is plainly something else."""
    start = file.head(512)
    for row in FORMATS:
        if re.match(row.start, start, re.DOTALL):
            return row
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(f"{file.name} is {what}.")
    ends = start + file.read(max(0, file.size - 8), min(file.size, 8))
    found = [names for pattern, names in _FOREIGN.items() if re.match(pattern, ends, re.DOTALL)]
    if re.fullmatch(_TENSORFLOW_DATA, file.path):
        found = [("the data of a TensorFlow checkpoint", "TensorFlow")]
    for what, library in found:
        raise FormatError(
            f"{file.name} is {what}, a format that is not read here. Open it with {library}, and "
            "pass its arrays to save()."
        )
    return None


def read_file(file: RandomAccessFile) -> WeightMap:
    """The tensors of one file."""
    found = format_of(file)
    if found is None and any(file.head(8)[4:]):
        raise FormatError(
            f"{file.name} is not a {_one_of([row.name for row in FORMATS])} file, or its start is "
            "damaged. Check the path, or download it again."
        )
    # What starts with a small number is taken for safetensors, whose reader says what is amiss.
    found = found or FORMATS[0]
    if found.is_replaced_atomically:
        file.allow_mapping()
    return found.read(file)
