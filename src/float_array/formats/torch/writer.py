"""Writing files that `torch.load(weights_only=True)` reads, without importing torch.

The pickle is assembled opcode by opcode, since `pickle` would import each function that it names.
"""

import json
import pickle
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from math import prod
from typing import IO, Any, NamedTuple

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import DTYPES, Shape
from float_array.errors import DTypeError, FormatError
from float_array.formats.flat_writer import write_tensors
from float_array.formats.packed import is_packed, stored_source
from float_array.formats.torch.reader import METADATA_MEMBER
from float_array.formats.torch.tensors import PAIRS_OF_FLOAT4
from float_array.formats.validation import MAX_HEADER_BYTES, MAX_PICKLE_STEPS
from float_array.formats.zip import aligned_member, new_member
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.weights.ties import map_distinct
from float_array.weights.tree import with_versions
from float_array.weights.treedef import TREE_KEY, VERSIONS_KEY, build_tree, read_versions

_FOLDER = "archive"
_MAX_INT_BITS = 2039  # a larger integer needs a pickle opcode that torch refuses

Opcodes = Iterator[bytes]


class _StoredTensor(NamedTuple):
    """A tensor to write to a torch file, in a torch storage that only tied weights share."""

    key: str  # the name of its storage in the archive
    name: str
    array: BaseFloatArray  # the values, or the bytes of a packed tensor
    shape: Shape
    dtype: str  # torch's name


class TorchWriter(FileWriter):
    """Writes a torch zip file. The same values, ties and metadata always give the same bytes."""

    def __init__(self, arrays: Mapping[str, BaseFloatArray], metadata: Mapping[str, str]) -> None:
        self._tensors: list[_StoredTensor] = []
        saved = map_distinct(self._add, arrays)
        if TREE_KEY in metadata:
            tree = build_tree(saved, metadata)
        else:
            tree = with_versions(saved, read_versions(metadata))
        opcodes = [pickle.PROTO + b"\2", *_pickled(tree), pickle.STOP]
        self._members = {"data.pkl": b"".join(opcodes), "byteorder": b"little", "version": b"3\n"}
        if extra := {k: text for k, text in metadata.items() if k not in (TREE_KEY, VERSIONS_KEY)}:
            self._members[METADATA_MEMBER] = json.dumps(extra, sort_keys=True).encode()
        self.size = sum(map(len, self._members.values()))
        if len(opcodes) > MAX_PICKLE_STEPS or self.size > MAX_HEADER_BYTES:
            raise FormatError("Too many entries or too much metadata for torch. Save to a folder.")
        self.size += sum(tensor.array.nbytes for tensor in self._tensors)

    def _add(self, name: str, array: BaseFloatArray) -> _StoredTensor:
        shape, dtype = array.shape, array.dtype.name
        if is_packed(array) and dtype == "float4_e2m1fn" and shape and shape[-1] % 2 == 0:
            shape, dtype = (*shape[:-1], shape[-1] // 2), PAIRS_OF_FLOAT4
        elif is_packed(array) or dtype not in DTYPES or DTYPES[dtype].torch is None:
            raise DTypeError(
                f"{quoted(name)} has dtype {dtype}, which torch lacks. Convert it, or remove it."
            )
        key = str(len(self._tensors))
        self._tensors.append(_StoredTensor(key, name, wrap(stored_source(array)), shape, dtype))
        return self._tensors[-1]

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        def open_member(key: str) -> IO[bytes]:
            info = aligned_member(f"{_FOLDER}/data/{key}", archive.start_dir)
            return archive.open(info, "w", force_zip64=True)

        tensors = [(x.name, x.array, partial(open_member, x.key)) for x in self._tensors]
        with zipfile.ZipFile(stream, "w") as archive:
            for name, content in self._members.items():
                archive.writestr(new_member(f"{_FOLDER}/{name}"), content)
            write_tensors(tensors, advance)


def _pickled(node: Any) -> Opcodes:
    """Yield the opcodes that pickle `node` in protocol 2, the only one that `weights_only` accepts.

    A node that is an iterator already consists of opcodes, and is passed through.
    """
    match node:
        case Iterator():
            yield from node
        case _StoredTensor():
            yield from _tensor(node)
        case str():
            text = node.encode(errors="surrogatepass")
            yield pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case bytes():
            yield from _call("_codecs.encode", node.decode("latin-1"), "latin1")
        case tuple():
            yield from _marked(node, pickle.TUPLE)
        case list():
            yield pickle.EMPTY_LIST
            yield from _marked(node, pickle.APPENDS)
        case dict():
            versions = getattr(node, "_metadata", None)
            yield from [pickle.EMPTY_DICT] if versions is None else _call("collections.OrderedDict")
            yield from _marked([part for pair in node.items() for part in pair], pickle.SETITEMS)
            if versions is not None:
                yield from (*_pickled({"_metadata": versions}), pickle.BUILD)
        case int() if node.bit_length() > _MAX_INT_BITS:
            raise DTypeError(
                f"The tree has an integer of {node.bit_length()} bits, and torch reads none of "
                f"over {_MAX_INT_BITS}. Store it as text."
            )
        case _:  # None, a bool or a number: strip the PROTO and STOP opcodes around it
            yield pickle.dumps(node, 2)[2:-1]


def _marked(items: Iterable[Any], end: bytes) -> Opcodes:
    yield pickle.MARK
    for item in items:
        yield from _pickled(item)
    yield end


def _global(name: str) -> Opcodes:
    module, _, attribute = name.rpartition(".")
    yield pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _call(function: str, *arguments: Any) -> Opcodes:
    yield from (*_global(function), *_pickled(arguments), pickle.REDUCE)


def _tensor(tensor: _StoredTensor) -> Opcodes:
    """Return the opcodes that rebuild a tensor from its storage.

    A dtype that has a typed storage class uses that class, as every torch since 1.6 expects.
    """
    classes = (DTYPES[tensor.dtype].torch or "" if tensor.dtype in DTYPES else "").split()
    if classes:
        version, kind, count, dtype = 2, f"{classes[0]}Storage", prod(tensor.shape), []
    else:
        version, kind, count = 3, "storage.UntypedStorage", tensor.array.nbytes
        dtype = [_global(f"torch.{tensor.dtype}")]
    reference = ("storage", _global(f"torch.{kind}"), tensor.key, "cpu", count)
    storage = iter((*_pickled(reference), pickle.BINPERSID))
    sizes = [max(1, size) for size in tensor.shape]
    strides = tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    hooks = _call("collections.OrderedDict")
    rebuild = f"torch._utils._rebuild_tensor_v{version}"
    return _call(rebuild, storage, 0, tensor.shape, strides, False, hooks, *dtype)
