"""Quantized weights as plain ones: (code - zero point) * scale."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape, as_dtype, is_floating
from float_array.base.regions import grid_of
from float_array.errors import DTypeError, ShapeError
from float_array.formats.packed import is_packed
from float_array.hf.config import model_dtype, with_config
from float_array.hf.quantization import (
    CONFIG_KEYS,
    METADATA_KEY,
    quantized,
    settings_in,
    without_settings,
)
from float_array.kernels.checked_cast import checked_cast, floating_dtype, widen
from float_array.models.quant.config import (
    COMPRESSED,
    Scaling,
    cannot_open,
    check_scheme,
    scalings_by_module,
)
from float_array.models.quant.unpack import Spread, Unpacked
from float_array.weights.weight_map import WeightMap, as_weights

# What only a quantized model has a use for: the scales of activations, and of the cache.
_OF_INPUTS = (
    ".input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".activation_scale",
    "_activation_scale",
    ".qscale_act",
    ".fake_quantizer.qscale_act",
    ".scale_input",
)
_MARKER = re.compile(r"(^|\.)(scaled_fp8|comfy_quant)$")  # by which ComfyUI knows a quantized model
_SCALES_BESIDE = ("scale", "qscale_weight", "scale_weight")  # of DeepSeek, Mistral and ComfyUI
_OF_CACHE = re.compile(
    r"(attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$|kv_fake_quantizer\.qscale_act$"
)


class _Stored(NamedTuple):
    """The names of a layer's tensors."""

    codes: str
    scales: str
    zeros: str | None
    shape: str | None
    groups: str | None


def dequantize(weights: Any, dtype: Any = "bfloat16", *, config: Any = None) -> WeightMap:
    """A lazy map whose quantized layers are plain weights of `dtype`. Their scales are dropped.

    It opens float8 with scales by tensor, channel or block, and the 4-bit and 8-bit integers of
    compressed-tensors; any other scheme raises DTypeError. `config` is the `quantization_config`,
    which a map from a model folder knows. Other tensors stay as they are.

    It snapshots what is not frozen, and reads nothing but the stored shapes of packed layers.
    """
    target = floating_dtype(dtype, "dequantize()")
    if target.itemsize < 2:
        raise DTypeError(
            f"Without their scales, quantized weights would be lost in {target}. "
            'Choose a wider type, such as "bfloat16".'
        )
    if not isinstance(config, dict | None):
        raise DTypeError(f"config is a quantization_config as a dict, not {type(config).__name__}.")
    given = as_weights(weights).snapshot()
    own = given.description.config
    if config is not None:
        given = with_config(given, config if settings_in(config) else {CONFIG_KEYS[0]: config})
    settings, found = settings_in(given.description.read_config()), quantized(given)
    check_scheme(settings)
    layers = dict(_layers(given, found.codes if found else [], settings))
    gone = {name for stored in layers.values() for name in stored}
    gone |= {name.removesuffix(".weight") + end for name in layers for end in _OF_INPUTS}
    gone.update(name for name in given if layers and _MARKER.search(name))
    for name in found.codes if found else ():
        # A model may keep tables of integers beside its layers.
        table = settings and given[name].dtype.itemsize > 1 and "weight" not in name
        if found and not (name in gone or table or _OF_CACHE.search(name)):
            raise cannot_open(found.scheme, f"{quoted(name)} has no scales of a kind that is known")
    items, made, scalings = [], {}, scalings_by_module(settings)
    places = {stored.codes: name for name, stored in layers.items()}
    for name, array in given.items():
        if name in places:
            name, stored = places[name], layers[places[name]]
            tie = tuple([part and given[part]._fa_source.identity() for part in stored])
            if tie not in made:
                layouts = scalings(name.removesuffix(".weight"))
                made[tie] = _opened(given, name, stored, settings, layouts, target)
            items.append((name, made[tie]))
        elif name not in gone and not ((settings or layers) and _OF_CACHE.search(name)):
            items.append((name, array))
    result = given._derive(items)
    if layers:
        result.metadata.pop(METADATA_KEY, None)
    return with_config(result, without_settings(own) if isinstance(own, dict) else own)


def activation_scales(weights: WeightMap) -> list[str]:
    """The scales that `dequantize` drops, and that leave no trace in its result."""
    return [name for name in weights if name.endswith(_OF_INPUTS) or _OF_CACHE.search(name)]


def dequantized(weights: WeightMap, dtype: DType | None = None) -> WeightMap:
    """`weights`, dequantized if it holds codes: to `dtype`, or to the one that it computes in."""
    if quantized(weights) is None:
        return weights
    return dequantize(weights, model_dtype(weights) if dtype is None else dtype)


def _layers(weights: WeightMap, names: list[str], settings: Any) -> Iterator[tuple[str, _Stored]]:
    """The name of each weight that can be opened, and what is stored for it."""

    def first(*names: str) -> str | None:
        return next(filter(weights.__contains__, names), None)

    integers = settings.get("quant_method") == COMPRESSED
    for codes in names:
        name, dtype = codes.removesuffix("_packed"), weights[codes].dtype
        if name != codes:
            known = integers and dtype == np.int32
        elif is_floating(dtype):
            known = dtype.name.startswith("float8") and not is_packed(weights[codes])
        else:
            known = integers and dtype == np.int8
        beside = (re.sub(r"\bweight$", end, name) for end in _SCALES_BESIDE)
        scales = first(f"{name}_scale_inv", f"{name}_scale", *beside)
        if known and scales and scales != codes and f"{name}_global_scale" not in weights:
            others = (first(f"{name}_{end}") for end in ("zero_point", "shape", "g_idx"))
            yield name, _Stored(codes, scales, *others)


def _opened(
    weights: WeightMap,
    name: str,
    stored: _Stored,
    settings: Any,
    layouts: list[Scaling],
    dtype: DType,
) -> BaseFloatArray:
    codes, scales = weights[stored.codes], weights[stored.scales]
    packed = stored.codes != name
    shape = _stored_shape(weights, stored) if packed else codes.shape
    grid = (*scales.shape, *[1] * (len(shape) - scales.ndim))
    fits = {
        Scaling(each.bits if packed else 8, block, each.symmetric)
        for each in layouts
        if (block := _block(shape, grid, each.block)) is not None
        if not packed or _packed_shape(shape, each.bits, -1) == codes.shape
    }
    if len(fits) != 1:
        raise ShapeError(
            f"{quoted(stored.codes)} has shape {codes.shape}, and its scales have {scales.shape}. "
            + (
                f"{'Several layouts' if fits else 'No layout'} in the quantization_config would "
                "give those. Check that the config and the names are the model's own."
                if settings
                else "That does not show the size of a block: load the model's folder, or pass "
                "its quantization_config as config=."
            )
        )
    bits, block, symmetric = fits.pop()
    if packed:
        codes = wrap(Unpacked(codes._fa_source, bits, shape, -1))
    if not is_floating(scales.dtype):
        if scales.dtype != np.uint8 or settings.get("scale_fmt") != "ue8m0":
            raise cannot_open("scaled", f"{quoted(stored.scales)} holds {scales.dtype}")
        scales = blockwise(_powers_of_two, scales, dtype=np.float32)
    grids = [scales.reshape(grid)]
    if stored.zeros is not None:
        grids.append(_zero_points(weights[stored.zeros], stored.zeros, grid, bits))
    elif not symmetric:
        raise ShapeError(f"{quoted(name)} is not symmetric, but has no zero points. Keep them.")
    groups = weights[stored.groups] if stored.groups else None
    if groups is not None and (groups.shape != shape[-1:] or groups.dtype.kind != "i"):
        raise ShapeError(f"{quoted(stored.groups)} does not give a group for each of the columns.")
    if any(1 < n < size for n, size in zip(grid, shape, strict=True)) or groups is not None:
        order = None if groups is None else groups._fa_source
        wide = [blockwise(widen, x, dtype=_wide(x.dtype)) for x in grids]
        grids = [wrap(Spread(x._fa_source, block, shape, order)) for x in wide]
    return blockwise(partial(_values, name, dtype), codes, *grids, dtype=dtype)


def _stored_shape(weights: WeightMap, stored: _Stored) -> Shape:
    shape, rank = weights.get(stored.shape or ""), weights[stored.codes].ndim
    if shape is None or shape.shape != (rank,) or shape.dtype.kind != "i" or rank < 2:
        raise ShapeError(f"{quoted(stored.codes)} has no weight_shape of {rank} integers. Keep it.")
    return tuple(shape.data().tolist())


def _packed_shape(shape: Shape, bits: int, axis: int) -> Shape | None:
    sizes = list(shape)
    sizes[axis] = -(-sizes[axis] * bits // 32)
    return tuple(sizes) if bits in (4, 8) and min(shape) >= 0 else None


def _block(shape: Shape, grid: Shape, given: Shape) -> Shape | None:
    """What one scale covers, if that is plain from the shapes or `given` for the last axes."""
    if len(grid) != len(shape):
        return None
    sizes = zip(shape, grid, (*[1] * len(shape), *given)[len(given) :], strict=True)
    block = tuple([1 if n == size else size if n == 1 else step for size, n, step in sizes])
    return block if grid_of(shape, block) == grid else None


def _zero_points(zeros: BaseFloatArray, name: str, grid: Shape, bits: int) -> BaseFloatArray:
    if zeros.dtype == np.int32 and len(grid) > 1 and zeros.shape == _packed_shape(grid, bits, -2):
        return wrap(Unpacked(zeros._fa_source, bits, grid, -2))
    if zeros.dtype.itemsize > 1 or zeros.shape != grid[: zeros.ndim] or zeros.size != np.prod(grid):
        raise ShapeError(
            f"{quoted(name)} is {zeros.dtype} of shape {zeros.shape}, which is not a zero point "
            f"for each of {grid} scales. Download the model again."
        )
    return zeros.reshape(grid)


def _wide(dtype: DType) -> DType:
    return as_dtype("float32") if is_floating(dtype) and dtype.itemsize < 4 else dtype


def _powers_of_two(exponents: NDArray) -> NDArray:
    return widen(exponents.view(as_dtype("float8_e8m0fnu")))


def _values(name: str, dtype: DType, codes: NDArray, scales: NDArray, *zeros: NDArray) -> NDArray:
    values = widen(codes).astype(np.result_type(_wide(dtype), _wide(scales.dtype)), copy=False)
    with np.errstate(all="ignore"):
        for zero in zeros:
            values -= widen(zero)
        values *= widen(scales)
    return checked_cast(values, dtype, name)
