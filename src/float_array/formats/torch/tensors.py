"""Building lazy arrays from the torch tensors and NumPy arrays that a parsed pickle describes."""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DTYPES, DType, as_dtype
from float_array.errors import DTypeError
from float_array.formats import npy
from float_array.formats.packed import PackedArray
from float_array.formats.strided import byte_swapped, storage_extent, strided_array
from float_array.formats.torch.safe_unpickle import Call, Global, Persistent
from float_array.formats.validation import checked_shape, corrupt, is_count
from float_array.storage.file import MemoryFile, RandomAccessFile

# The dtype of each storage class. Quantized tensors are skipped, but their size must be known.
_STORAGES = {
    f"{kind}Storage": name for name, row in DTYPES.items() for kind in (row.torch or "").split()
}

# The torch dtypes that NumPy lacks, and the unsigned integer dtype that each is read as.
PAIRS_OF_FLOAT4 = "float4_e2m1fn_x2"
_RAW = dict.fromkeys([PAIRS_OF_FLOAT4, "bits8", "bits1x8", "bits2x4", "bits4x2"], "uint8")
_RAW["bits16"] = "uint16"


class Storage(NamedTuple):
    """A pickle's reference to a torch storage, the flat buffer that tensors are views of."""

    key: str
    dtype: DType
    size: int  # in elements
    start: int  # in elements. It is 0 except in very old files, which have views of storages


def storage_of(file: RandomAccessFile, reference: Any) -> Storage:
    """Parse a pickle's persistent reference to a storage. Raise FormatError if it is invalid."""
    match reference:
        case Persistent(("storage", Global(kind), str(key), _, size, *_) as fields):
            view = fields[5] if len(fields) > 5 else None
            start = view[1] if type(view) is tuple and len(view) == 3 else 0
            dtype = _STORAGES.get(kind.rpartition(".")[2])
            if dtype is not None and is_count(size) and is_count(start):
                return Storage(key, as_dtype(dtype), size, start)
    raise corrupt(file, "it refers to a storage of no known kind or size")


class ArrayBuilder:
    """Builds lazy arrays for the tensors and ndarrays in one parsed pickle of a torch file.

    Tensors that are identical views of one torch storage become the same array, so they stay tied.
    """

    def __init__(
        self,
        file: RandomAccessFile,
        open_storage: Callable[[str], RandomAccessFile],
        big_endian: bool,
    ) -> None:
        self._file, self._open_storage, self._big_endian = file, open_storage, big_endian
        self._tensors: dict[Hashable, BaseFloatArray] = {}
        self._ndarrays: dict[Call, BaseFloatArray | str | None] = {}
        self._contents: dict[int, MemoryFile] = {}  # by id(); the pickle keeps each string alive

    def make(self, call: Call, name: str) -> BaseFloatArray | str | None:
        """Return the array that the pickled `call` would construct, or None if it builds no array.

        For an array of an unsupported dtype, the result is a string that describes it.
        """
        match call.function:
            case Global("torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2"):
                return self._tensor(call.arguments, name, typed=True)
            case Global("torch._utils._rebuild_tensor_v3"):
                return self._tensor(call.arguments, name, typed=False)
            case Global(function) if function.startswith(("numpy.core.", "numpy._core.")):
                if call not in self._ndarrays:
                    self._ndarrays[call] = self._numpy(function.rpartition(".")[2], call, name)
                return self._ndarrays[call]
        return None

    def converted(self, array: BaseFloatArray, kind: Any) -> BaseFloatArray | str:
        """Lazily cast `array` back to the torch dtype `kind` that it had on its device.

        Some devices save a tensor in a wider dtype. If `kind` is unsupported, the result is a
        string that describes it.
        """
        name = _name_in("torch.", kind)
        if name == array.dtype.name:
            return array
        if (dtype := _named_dtype(name)) is None:
            return f"a tensor of dtype {name}"
        return blockwise(partial(np.asarray, dtype=dtype), array, dtype=dtype)

    def _tensor(self, arguments: Any, name: str, *, typed: bool) -> BaseFloatArray | str:
        file = self._file
        if type(arguments) is not tuple or not 4 <= len(arguments) <= 8:
            raise corrupt(file, f"{quoted(name)} lacks a storage, an offset, a shape or strides")
        reference, offset, sizes, strides = arguments[:4]
        storage, shape = storage_of(file, reference), checked_shape(file, name, sizes_in(sizes))
        strides = sizes_in(strides)
        if len(strides) != len(shape) or not all(map(is_count, (offset, *strides))):
            raise corrupt(file, f"the offset and strides of {quoted(name)} do not fit its shape")
        kind, dtype = "", storage.dtype
        if not typed:
            kind = _name_in("torch.", arguments[6] if len(arguments) > 6 else None)
            if (found := _named_dtype(_RAW.get(kind, kind))) is None:
                return f"a tensor of dtype {kind}"
            dtype = found
        flags = _flags(arguments[6 if typed else 7 :])
        if "neg" in flags and dtype.kind == "b":
            raise corrupt(file, f"{quoted(name)} holds negated booleans")
        key = (storage, offset, shape, strides, kind, *flags)
        if key not in self._tensors:
            data = self._open_storage(storage.key)
            start = storage.start * storage.dtype.itemsize + offset * dtype.itemsize
            end = start + storage_extent(shape, strides) * dtype.itemsize
            if 0 not in shape and end > data.size:
                raise corrupt(file, f"{quoted(name)} reaches past the end of its storage")
            decoders: list[Any] = [byte_swapped] * self._big_endian
            decoders += [np.negative] * ("neg" in flags)
            decoders += [np.conjugate] * ("conj" in flags and dtype.name.startswith("complex"))
            array = strided_array(data, start, shape, strides, dtype, name, decoders)
            if kind == PAIRS_OF_FLOAT4:
                unpacked = (*shape[:-1], 2 * prod(shape[-1:]))
                array = PackedArray(array, unpacked, as_dtype("float4_e2m1fn"), name)
            self._tensors[key] = array
        return self._tensors[key]

    def _numpy(self, function: str, call: Call, name: str) -> BaseFloatArray | str | None:
        axes: Any = None
        match function, call.arguments, call.state:
            case "_reconstruct", _, (_, sizes, kind, fortran, content):
                pass
            case "_frombuffer", (content, kind, sizes, order), _:
                fortran = order == "F"
            case "_frombuffer", (content, kind, sizes, "K", tuple(axes)), _:
                fortran = False
            case "scalar", (kind, content), _:
                sizes, fortran = (), False
            case _:
                return None
        dtype, swap = _numpy_dtype(kind)
        if dtype is None:
            return "NumPy values that are not numbers"
        shape, data = checked_shape(self._file, name, sizes), self.bytes_in(content)
        if data is None or data.size != prod(shape) * dtype.itemsize:
            raise corrupt(self._file, f"the bytes of {quoted(name)} do not fill its shape")
        array = npy.dense(data, 0, shape, dtype, name, fortran=bool(fortran), swap=swap)
        if axes is None:
            return array
        if sorted(checked_shape(self._file, name, axes)) != list(range(len(shape))):
            raise corrupt(self._file, f"the axes of {quoted(name)} do not fit its shape")
        return array.transpose(axes)

    def bytes_in(self, content: Any) -> MemoryFile | None:
        """Return pickled bytes as an in-memory file, or None if `content` does not hold bytes."""
        match content:  # before protocol 3, bytes are pickled as text
            case Call(Global("_codecs.encode"), (str(text), "latin1")):
                content = text
            case Call(Global("builtins.bytes" | "builtins.bytearray"), ()):
                content = b""
        if not isinstance(content, str | bytes | bytearray):
            return None
        if id(content) not in self._contents:
            try:
                raw = content.encode("latin-1") if isinstance(content, str) else bytes(content)
            except UnicodeEncodeError:
                return None
            self._contents[id(content)] = MemoryFile(raw)
        return self._contents[id(content)]


def dtype_named_by(node: Any) -> str | None:
    """Return `str(dtype)` if the pickle node is a torch or NumPy dtype, and otherwise None."""
    if (name := _name_in("torch.", node)) != "unknown":
        return node.name if name == "bool" or _named_dtype(name) is not None else None
    dtype, swap = _numpy_dtype(node)
    return None if dtype is None else str(dtype.newbyteorder(">") if swap else dtype)


def stored_dtype(name: str) -> DType | None:
    """Return the NumPy dtype that is used to read a tensor of the torch dtype `name`.

    Returns None if the dtype is unsupported, or packs two float4 values into a byte.
    """
    if name == "bool":
        return as_dtype(name)
    return None if name == PAIRS_OF_FLOAT4 else _named_dtype(_RAW.get(name, name))


def sizes_in(sizes: Any) -> tuple[Any, ...]:
    """Return the items of a pickled tuple or `torch.Size`, or else `(None,)`, an invalid shape."""
    match sizes:
        case tuple(found) | Call(Global("torch.Size"), (tuple(found),)):
            return found
    return (None,)


def _flags(rest: tuple[Any, ...]) -> list[str]:
    """Return which of torch's lazy negation and conjugation flags a pickled tensor has set.

    `rest` holds the trailing arguments of torch's call that rebuilds the tensor.
    """
    items = rest[0].items[:16] if rest and isinstance(rest[0], Call) else []
    pairs = zip(items[::2], items[1::2], strict=True)
    return [key for key, value in pairs if key in ("neg", "conj") and value is True]


def _name_in(module: str, value: Any) -> str:
    """Return the name of a pickled global without the prefix `module`, or "unknown"."""
    found = isinstance(value, Global) and value.name.startswith(module)
    return value.name.removeprefix(module) if found else "unknown"


def _named_dtype(name: str) -> DType | None:
    if not name.isidentifier():  # np.dtype would parse anything else as a record or a date
        return None
    if name == "complex32":
        as_dtype("bfloat16")  # imports ml_dtypes, whose newer versions define complex32
    if not name.startswith(("bfloat", "float", "int", "uint", "complex")):
        return None
    try:
        return as_dtype(name)
    except DTypeError:
        return None


def _numpy_dtype(kind: Any) -> tuple[DType | None, bool]:
    """Return a pickled NumPy dtype (None if it is not numeric), and whether it is big-endian."""
    match kind:
        case Call(Global("numpy.dtype"), (code, *_), (_, order, *_)):
            if isinstance(code, str):
                return npy.NUMERIC_DTYPES.get(code), order == ">"
            return _named_dtype(_name_in("ml_dtypes.", code)), order == ">"
    return None, False
