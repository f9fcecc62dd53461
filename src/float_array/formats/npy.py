"""NumPy's npy format: a version, a header in the form of a Python dict, then the values."""

import re
from math import prod

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import DType, Shape
from float_array.errors import FormatError
from float_array.formats.strided import byte_swapped, dense_strides, strided_array
from float_array.formats.validation import (
    MAX_TENSORS,
    checked_shape,
    corrupt,
    finish_read,
    over_limit,
    trailing_data,
)
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.weight_map import WeightMap

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000  # NumPy's own limit

# The name for an array that has no name in its file. np.savez uses the same name.
UNNAMED = "arr_0"

# The header is parsed with patterns, because Python's parser and np.dtype are unsafe on bad input.
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[)""")
_FORTRAN = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)\s*[,}]""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(((?:\s*+[0-9]{1,20}+L?\s*+(?:,|(?=\))))*+)\s*\)""")

# The numeric and boolean dtypes, by codes such as "f4".
NUMERIC_DTYPES = {f"{x.kind}{x.itemsize}": x for x in map(np.dtype, "?bhiqBHIQefdgFDG")}


def read(file: RandomAccessFile) -> WeightMap:
    """Return the array of an npy file, or several if `np.save` was called repeatedly on it."""
    weights, position = WeightMap(), 0
    while (rest := FileSlice(file, position, file.size - position)).head(len(MAGIC)) == MAGIC:
        if len(weights) == MAX_TENSORS:
            raise over_limit(file, "tensors", MAX_TENSORS)
        found = read_array(file, rest, name := f"arr_{len(weights)}")
        if isinstance(found, str) and weights:
            break
        if isinstance(found, str):
            raise FormatError(
                f"{file.name} holds {quoted(found)}, not numbers of a dtype that npy supports. "
                "Save numbers, or use safetensors for bfloat16 and float8."
            )
        weights[name], position = found[0], position + found[1]
    return finish_read(weights, file, trailing_data(file, position))


def dense(
    file: RandomAccessFile,
    offset: int,
    shape: Shape,
    dtype: DType,
    name: str,
    *,
    fortran: bool,
    swap: bool,
) -> BaseFloatArray:
    """Return a lazy array whose values are stored contiguously in `file`, from byte `offset` on.

    Args:
        fortran: Whether the values are in Fortran order, rather than C order.
        swap: Whether the values are big-endian, so that their bytes must be swapped.
    """
    strides = dense_strides(shape[::-1])[::-1] if fortran else dense_strides(shape)
    return strided_array(file, offset, shape, strides, dtype, name, [byte_swapped] * swap)


def read_array(
    file: RandomAccessFile, content: RandomAccessFile, name: str
) -> tuple[BaseFloatArray, int] | str:
    """Parse the npy header at the start of `content`, which is a part of `file`.

    Return a lazy array and the offset at which its values end. If the values are not numbers,
    return a description of them instead, such as "records".
    """
    start = content.head(256)
    if not start.startswith(MAGIC) or start[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise corrupt(file, f"{quoted(name)} is not in a known version of the npy format")
    begin = 10 if start[6] == 1 else 12
    end = begin + int.from_bytes(start[8:begin], "little")
    if end > content.size:
        raise corrupt(file, f"{quoted(name)} is truncated in its header")
    if end > len(start):
        start = content.head(min(end, MAX_HEADER_BYTES))
    header = start[begin:end].decode("latin-1")
    descr, fortran, sizes = _DESCR.search(header), _FORTRAN.search(header), _SHAPE.search(header)
    if descr and descr[1] is None:
        return "records"
    if not (descr and fortran and sizes) or end > MAX_HEADER_BYTES:
        raise corrupt(file, f"the header of {quoted(name)} is not a dtype, an order and a shape")
    dtype = NUMERIC_DTYPES.get(descr[1].lstrip("<>|="))
    if dtype is None:
        return f"dtype {descr[1]}"
    shape = checked_shape(file, name, list(map(int, re.findall("[0-9]+", sizes[1]))))
    if (needed := end + prod(shape) * dtype.itemsize) > content.size:
        raise corrupt(file, f"{quoted(name)} is truncated to {content.size} of {needed} bytes")
    order, swap = fortran[1] == "True", descr[1][0] == ">"
    return dense(content, end, shape, dtype, name, fortran=order, swap=swap), needed
