"""Which format a file has, going by its content."""

import re
import stat
from collections.abc import Callable
from importlib import import_module

from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.formats import safetensors
from float_array.errors import FormatError
from float_array.storage.files import OpenFile

Reader = Callable[[OpenFile], WeightMap]


def _later(module: str, function: str = "read") -> Reader:
    """A reader that is imported on first use, to keep `import float_array` quick."""
    return lambda file: getattr(import_module(module), function)(file)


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
    rb"\x93NUMPY": _later("float_array.checkpoints.formats.npy"),
    rb"GGUF": _later("float_array.checkpoints.formats.gguf"),
    rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _later(
        "float_array.checkpoints.formats.torch", "read_legacy"
    ),
    rb"L119547037146038801333356L?\n": _later(
        "float_array.checkpoints.formats.torch", "read_legacy"
    ),  # before protocol 2
}

# What often stands in a checkpoint's place, and the way out.
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` beside it",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, not the weights. Download the raw file instead",
    rb"\x89HDF\r\n": "an HDF5 file. Open it with h5py or Keras, and pass its datasets to chunked()",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY|\x04\x22M\x18|x[\x01^\x9c\xda](?!..\0{4})": (
        "compressed as a whole. Unpack it first"
    ),
    rb"(?:.{257}ustar|7z\xbc\xaf|Rar!)": "a tar, 7z or RAR archive. Unpack it first",
    rb"\x80.{,64}torch\.distributed\.checkpoint": (
        "the metadata of a torch distributed checkpoint. Join that with "
        "torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
    ),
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


def reader_of(file: OpenFile) -> Reader | None:
    """None if the file starts as no format does. Refuses what is plainly something else."""
    if not stat.S_ISREG(file.descriptor.status.st_mode):
        raise FormatError(f"{file.name} is not a regular file. Copy its content to one first.")
    start = file.read(0, min(file.size, 512))
    for pattern, reader in _READERS.items():
        if re.match(pattern, start, re.DOTALL):
            return reader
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


def read_file(file: OpenFile) -> WeightMap:
    """The tensors of one file."""
    reader = reader_of(file)
    if reader is None and any(file.read(0, min(file.size, 8))[4:]):
        raise FormatError(
            f"{file.name} is not a safetensors, torch, npz, npy or GGUF file, or its start is "
            "damaged. Check the path, or download it again."
        )
    # What starts with a small number is taken for safetensors, whose reader says what is amiss.
    return (reader or safetensors.read)(file)
