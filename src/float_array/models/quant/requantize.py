"""Stores a changed model in the quantization scheme of the model that it was computed from.

This is what `--quantize same` does. Rounding can erase a small change, such as a LoRA update, so
this module also measures how much of a change survives.
"""

import re
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import format_list, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import Region, grid_of
from float_array.errors import DTypeError
from float_array.hf.config import Config, with_config
from float_array.hf.linear_layers import matrices_of
from float_array.hf.quantization import quantization_of, settings_in
from float_array.kernels.casts import widen
from float_array.kernels.quantize import FLOAT8
from float_array.models.quant.encode import Encoding, encode
from float_array.sources.scan import ScanItem, scan
from float_array.weights.weight_map import WeightMap

_METHODS = ("compressed-tensors", "fp8", "fbgemm_fp8")
_SCALE_DTYPES = ("float32", "float16", "bfloat16")


def check_can_requantize(source: WeightMap) -> None:
    """Raise DTypeError unless a model is quantized with a method that `requantize` can write."""
    if (found := quantization_of(source)) is None:
        raise DTypeError(
            "The source is not quantized, so it has no scheme to keep. Name a scheme instead."
        )
    if settings_in(source.description.read_config()).get("quant_method") not in _METHODS:
        raise _cannot_write(
            f"it is {quoted(found.scheme)}, and only a config whose quant_method is "
            f"{format_list(_METHODS)} is supported"
        )


def _cannot_write(reason: str) -> DTypeError:
    return DTypeError(
        f"The source's own quantization scheme cannot be written: {reason}. Name a scheme such as "
        '"fp8" instead, or leave the result unquantized.'
    )


def requantize(source: WeightMap, dequantized: WeightMap, changed: WeightMap) -> WeightMap:
    """Return a lazy copy of `changed` in which the layers are quantized as they are in `source`.

    Args:
        source: A quantized model.
        dequantized: The result of dequantizing `source`.
        changed: A model that was computed from `dequantized`. A layer that it shares with
            `dequantized` gets the very tensors of `source`.
    """
    config = source.description.read_config()
    settings, former = settings_in(config), changed.description.former_names
    # The codes, scales and so on that dequantizing has replaced, by module.
    stored: dict[str, dict[str, BaseFloatArray]] = {}
    for name, array in source.items():
        if not _is_same(array, dequantized.get(name)):
            module, _, part = name.rpartition(".")
            stored.setdefault(module, {})[part] = array
    tensors: dict[str, BaseFloatArray] = {}
    new_modules: list[str] = []
    for name, array in changed.items():
        old_name = name if name in dequantized else former.get(name, name)
        old, (module, _, part) = dequantized.get(old_name), old_name.rpartition(".")
        if old is None or _is_same(old, source.get(old_name)):
            tensors[name] = array
            new_modules += matrices_of({name: array}).values() if name not in source else ()
            continue
        parts = stored[module]
        if not _is_same(array, old):
            parts |= _encode_like(name, array, old.shape, parts, settings)
        tensors |= {name.removesuffix(part) + key: x for key, x in parts.items()}
    # The scales of the KV cache belong to modules that have no weight.
    layers = {name.rpartition(".")[0] for name in dequantized}
    for module in (module for module in stored if module not in layers):
        tensors |= {f"{module}.{key}".lstrip("."): x for key, x in stored[module].items()}
    result = changed._derive(tensors.items())
    return with_config(result, _with_settings(changed, config, new_modules))


def _is_same(a: BaseFloatArray, b: BaseFloatArray | None) -> bool:
    return b is not None and a._fa_source.identity() == b._fa_source.identity()


def _with_settings(changed: WeightMap, source_config: Config, unquantized: list[str]) -> Config:
    """Return the config of `changed` with the source's settings, extended to skip new modules."""
    settings = settings_in(source_config)
    key = "modules_to_not_convert" if "fp8" in settings["quant_method"] else "ignore"
    if unquantized:  # by default, transformers skips the head and compressed-tensors nothing
        old = settings.get(key) or ([] if key == "ignore" else ["lm_head"])
        settings = settings | {key: [*dict.fromkeys([*old, *unquantized])]}
    return {**changed.description.read_config(), "quantization_config": settings}


def _encode_like(
    name: str,
    weight: BaseFloatArray,
    shape: Shape,
    stored: dict[str, BaseFloatArray],
    settings: Config,
) -> dict[str, BaseFloatArray]:
    """Return new codes and scales for `weight`, in the layout of its module's `stored` tensors.

    `shape` is the shape that the weight had. Tensors are keyed by the last part of their names.
    """
    part = name.rpartition(".")[2]
    codes_key = part if part in stored else f"{part}_packed"
    scales_key = next((x for x in (f"{part}_scale_inv", f"{part}_scale") if x in stored), "")
    if extra := [x for x in ("zero_point", "g_idx", "global_scale") if f"{part}_{x}" in stored]:
        raise _cannot_write(f"{quoted(name)} has a {quoted(f'{part}_{extra[0]}')}")
    if codes_key not in stored or not scales_key or weight.shape != shape or len(shape) < 2:
        raise _cannot_write(f"{quoted(name)} has a new shape, or is stored in an unusual layout")
    codes, scales = stored[codes_key], stored[scales_key]
    bits = _bits(codes, shape[-1], settings)
    if bits is None or scales.dtype.name not in _SCALE_DTYPES:
        raise _cannot_write(f"{quoted(name)} has {codes.dtype} codes and {scales.dtype} scales")
    grid = (*scales.shape, *[1] * (len(shape) - scales.ndim))
    block = _block(shape[-2:], grid[-2:], settings)
    # Fused experts are treated as one tall matrix, so no block may reach into the next expert.
    if block is None or grid[:-2] != shape[:-2] or (shape[:-2] and shape[-2] % block[0]):
        raise _cannot_write(f"{quoted(name)} has scales of shape {scales.shape}")
    powers_of_two = settings.get("scale_fmt") == "ue8m0"
    encoding = Encoding(bits, block, scales.dtype, codes.dtype == np.int32, powers_of_two)
    matrix, old_scales = weight.reshape(-1, shape[-1]), scales.reshape(prod(grid[:-1]), grid[-1])
    new_codes, new_scales = encode(name, matrix, encoding, old_scales)
    return {codes_key: new_codes.reshape(codes.shape), scales_key: new_scales.reshape(scales.shape)}


def _weight_settings(settings: Config) -> list[Config]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _bits(codes: BaseFloatArray, columns: int, settings: Config) -> int | None:
    """Return the `Encoding.bits` of stored codes, or None if they are unsupported or ambiguous."""
    if codes.dtype.name == "float8_e4m3fn":
        return FLOAT8
    sizes = {x.get("num_bits", 8) for x in _weight_settings(settings) if x.get("type") != "float"}
    if codes.dtype == np.int32:
        sizes = {n for n in sizes if n in (4, 8) and -(-columns * n // 32) == codes.shape[-1]}
    return sizes.pop() if len(sizes) == 1 and codes.dtype in (np.int8, np.int32) else None


def _block(shape: Shape, grid: Shape, settings: Config) -> Shape | None:
    """Return the shape of the blocks that share a scale, or None if the config leaves it open."""
    configured: list[Any] = [(1, 1), settings.get("weight_block_size")]
    for layer in _weight_settings(settings):
        configured += [layer.get("block_structure"), (1, max(1, layer.get("group_size") or 1))]
    blocks = set()
    for sizes in filter(None, configured):
        sizes = map(int, re.findall(r"\d+", str(sizes)))  # older versions wrote "128x128"
        axes = zip(shape, grid, sizes, strict=True)
        blocks.add(tuple([1 if n == size else size if n == 1 else step for size, n, step in axes]))
    fitting = [block for block in blocks if grid_of(shape, block) == grid]
    return fitting[0] if len(fitting) == 1 else None


class Survival(NamedTuple):
    """How well an update to some layers is preserved when they are quantized."""

    fraction: float  # the stored change, projected onto the update, relative to the update
    error: float  # the norm of the stored change minus the update, relative to the update
    by_layer: dict[str, float]  # the `fraction` of each tensor that the update changes


def measure_survival(
    exact: tuple[WeightMap, WeightMap], rounded: tuple[WeightMap, WeightMap]
) -> Survival | None:
    """Read the quantized layers that an update changes, and compare it with its rounded form.

    Each pair has the model before the update and after it. The `rounded` models were quantized and
    dequantized again. Returns None if no quantized layer changes.
    """
    (before, after), former = exact, exact[1].description.former_names
    items, sums = [], dict[str, list[list[float]]]()
    for name, array in after.items():
        old = name if name in before else former.get(name, name)
        if old not in before or before[old].shape != array.shape or _is_same(array, before[old]):
            continue
        if not _is_same(array, rounded[1][name]):
            arrays = before[old], array, rounded[0][old], rounded[1][name]
            items.append(ScanItem(name, [x._fa_source for x in arrays], sums.setdefault(name, [])))

    def add(results: list[list[float]], region: Region, *blocks: NDArray) -> None:
        before, after, rounded_before, rounded_after = (widen(x).reshape(-1) for x in blocks)
        update, stored = after - before, rounded_after - rounded_before
        error = stored - update
        pairs = (update, update), (update, stored), (error, error)
        results.append([np.einsum("i,i", x, y, dtype=np.float64) for x, y in pairs])

    scan(items, add)
    # Sorted, so that the timing of the threads has no effect.
    totals = {name: np.sort(np.reshape(x, (-1, 3)), axis=0).sum(axis=0) for name, x in sums.items()}
    squares, products, errors = sum(totals.values(), np.zeros(3))
    by_layer = {name: x[1] / x[0] for name, x in totals.items() if x[0]}
    return Survival(products / squares, (errors / squares) ** 0.5, by_layer) if squares else None
