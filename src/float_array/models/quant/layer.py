"""The contract between `dequantize` and the quantization schemes.

A scheme is a module with one function, a `LayerFinder`, and a row in the table in `schemes.py`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import DType, Shape
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.hf.config import Config
from float_array.weights.weight_map import WeightMap


class Layer(NamedTuple):
    """One quantized layer of a model: the tensors that store it, and how to dequantize it."""

    name: str  # the name of the dequantized weight
    stored: list[str]  # the names of the tensors that the weight replaces, with the codes first
    scheme: str  # the name that users know, such as "NVFP4 (ModelOpt)"
    shape: Shape  # of the dequantized weight
    decode: Callable[[DType], BaseFloatArray]  # returns the weight as a lazy array of that dtype
    stored_type: str = ""  # of the codes, such as "int4"; empty if their dtype says it


# A function of a weight map, the names of the tensors of codes that no other scheme has taken, and
# the `quantization_config`. It returns the layers that it recognizes, and skips all other codes. It
# reads no weights, only small tensors that hold a shape or settings.
LayerFinder: TypeAlias = Callable[[WeightMap, list[str], Config], Iterable[Layer]]


def unsupported(scheme: object, reason: str) -> DTypeError:
    """Return the error for a model that cannot be dequantized."""
    return DTypeError(
        f"These weights are quantized ({quoted(scheme)}) in a way that cannot be undone: {reason}. "
        "Start from the unquantized model, or copy the weights unchanged."
    )


def required(
    weights: Mapping[str, BaseFloatArray], name: str, codes: str, *shapes: Shape
) -> BaseFloatArray:
    """Return the tensor `name`, which is needed to decode the tensor `codes`.

    Raises ShapeError if the tensor is missing, or if `shapes` are given and it has none of them.
    """
    if name not in weights:
        raise ShapeError(
            f"{quoted(codes)} cannot be dequantized without {quoted(name)}, which is missing. "
            "Keep all the tensors of a quantized layer together."
        )
    if shapes and weights[name].shape not in shapes:
        raise ShapeError(
            f"{quoted(name)} has shape {weights[name].shape}, but {quoted(codes)} needs "
            f"{shapes[0]}. Check that the config and the tensors belong to the same model."
        )
    return weights[name]


def configured_module(weights: WeightMap, codes: str) -> str:
    """Return the name that the config has for the module of `codes`, even after a `rename`."""
    name = weights.description.former_names.get(codes, codes)
    return name.removesuffix("_packed").removesuffix(".weight")


def is_size(value: Any) -> bool:
    """Return whether a value from a model's files is a size that the kernels can compute with."""
    return type(value) is int and 0 < value < 1 << 48


def configured_sizes(sizes: Any) -> Shape:
    """Return a list of sizes from a quantization config, or raise FormatError if it is not one."""
    if not isinstance(sizes, list | tuple) or not all(map(is_size, sizes)):
        raise FormatError(f"The quantization_config has {quoted(sizes)} where sizes belong.")
    return tuple(sizes)


def section(parent: Any, key: str) -> Config:
    """Return the dict under `key` in a part of a config, or an empty dict if there is none."""
    found = parent.get(key) if isinstance(parent, dict) else None
    return found if isinstance(found, dict) else {}
