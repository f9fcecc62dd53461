"""NumPy's npy format: a version, a header in the form of a Python dict, then the values."""

import re
from math import prod

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import DType, Shape
from float_array.errors import FormatError
from float_array.formats.strided import dense_strides, laid_out, swapped
from float_array.formats.validation import (
    MAX_TENSORS,
    checked_shape,
    corrupt,
    finish_read,
    over_limit,
    trailing,
)
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.weights.weight_map import WeightMap

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000  # NumPy's own limit

# The name of an array that a file gives none, as in np.savez.
UNNAMED = "arr_0"

# Matched, not evaluated: neither Python's parser nor np.dtype is safe from hostile text.
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[)""")
_FORTRAN = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)\s*[,}]""")
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(((?:\s*+[0-9]{1,20}+L?\s*+(?:,|(?=\))))*+)\s*\)""")
_NUMBERS = {f"{dtype.kind}{dtype.itemsize}": dtype for dtype in map(np.dtype, "?bhiqBHIQefdgFDG")}


def read(file: RandomAccessFile) -> WeightMap:
    """One array, or several if `np.save` was called again on the open file."""
    weights, position = WeightMap(), 0
    while (rest := FileSlice(file, position, file.size - position)).head(len(MAGIC)) == MAGIC:
        if len(weights) == MAX_TENSORS:
            raise over_limit(file, "tensors", MAX_TENSORS)
        found = read_array(file, rest, name := f"arr_{len(weights)}")
        if isinstance(found, str) and weights:
            break
        if isinstance(found, str):
            raise FormatError(
                f"{file.name} holds {quoted(found)}, not numbers of a type that it can name. "
                "Save numbers, or use safetensors for bfloat16 and float8."
            )
        weights[name], position = found[0], position + found[1]
    return finish_read(weights, file, trailing(file, position))


def number_type(code: str) -> DType | None:
    """The dtype of a code such as "f4", if it is a number or a boolean."""
    return _NUMBERS.get(code)


def dense(
    span: RandomAccessFile,
    skip: int,
    shape: Shape,
    dtype: DType,
    name: str,
    *,
    fortran: bool,
    swap: bool,
) -> BaseFloatArray:
    """An array as NumPy stores one."""
    strides = dense_strides(shape[::-1])[::-1] if fortran else dense_strides(shape)
    return laid_out(span, skip, shape, strides, dtype, name, [swapped] * swap)


def read_array(
    file: RandomAccessFile, span: RandomAccessFile, name: str
) -> tuple[BaseFloatArray, int] | str:
    """The array and where it ends, or what it holds if that is not numbers. Reads the header."""
    start = span.head(256)
    if not start.startswith(MAGIC) or start[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise corrupt(file, f"{quoted(name)} does not start as a known version of npy does")
    begin = 10 if start[6] == 1 else 12
    end = begin + int.from_bytes(start[8:begin], "little")
    if end > span.size:
        raise corrupt(file, f"{quoted(name)} is cut short in its header")
    if end > len(start):
        start = span.head(min(end, MAX_HEADER_BYTES))
    header = start[begin:end].decode("latin-1")
    descr, fortran, sizes = _DESCR.search(header), _FORTRAN.search(header), _SHAPE.search(header)
    if descr and descr[1] is None:
        return "records"
    if not (descr and fortran and sizes) or end > MAX_HEADER_BYTES:
        raise corrupt(file, f"the header of {quoted(name)} is not a dtype, an order and a shape")
    dtype = number_type(descr[1].lstrip("<>|="))
    if dtype is None:
        return f"dtype {descr[1]}"
    shape = checked_shape(file, name, list(map(int, re.findall("[0-9]+", sizes[1]))))
    if (needed := end + prod(shape) * dtype.itemsize) > span.size:
        raise corrupt(file, f"{quoted(name)} is cut short, to {span.size} bytes of {needed}")
    order, swap = fortran[1] == "True", descr[1][0] == ">"
    return dense(span, end, shape, dtype, name, fortran=order, swap=swap), needed
