"""GPTQ, as AutoGPTQ and GPTQModel store it: weight = (code - zero point) * scale.

A layer is stored transposed. `qweight` packs the codes along the input features, and `qzeros` packs
the zero points along the output features. `g_idx` has the group of each input feature.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import wrap
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError, ShapeError
from float_array.hf.config import Config
from float_array.hf.embeddings import TOKEN_EMBEDDING
from float_array.kernels.integers import unpack
from float_array.models.quant.downloaded import download_once
from float_array.models.quant.float4 import transposed
from float_array.models.quant.integers import IntegerLayer, UnpackedCodes, of_kind, word_count
from float_array.models.quant.layer import Layer, configured_sizes, required, section, unsupported
from float_array.models.quant.linear import in_model_layout
from float_array.weights.weight_map import WeightMap

_BITS = (2, 3, 4, 8)
_UNQUANTIZED = (16, 32)  # AutoRound gives these bits to the modules that it skips
_ROWS_PER_READ = 512


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the layers of a GPTQ model. Raises DTypeError for a layout such as Marlin's."""
    names = [name for name in code_names if name.rpartition(".")[2] == "qweight"]
    if not settings and not names:
        return
    if not settings:
        raise DTypeError(
            f'These weights are quantized ("GPTQ or AWQ"), and only a config says how to decode '
            f"{quoted(names[0])}. Load the model's folder, or pass its quantization_config as "
            "config=."
        )
    version = _checked_format(settings)
    # Each entry of "dynamic" changes the settings of the modules that match its pattern. The shapes
    # of a layer show which settings it has, so the patterns are not needed.
    changes = [x for x in section(settings, "dynamic").values() if isinstance(x, dict)]
    variants = [settings, *[settings | x for x in changes if x.get("bits") not in _UNQUANTIZED]]
    if any(_checked_format(x) != version for x in variants):
        raise unsupported("gptq", "its layers have different checkpoint formats")
    options = {_bits_and_group_size(x) for x in variants}
    for codes in names:
        layer = _layer(weights, codes, options, version, bool(settings.get("desc_act")))
        is_embedding = TOKEN_EMBEDDING.search(layer.name)  # its rows are the input features
        yield transposed(layer) if is_embedding else in_model_layout(weights, layer)


def _checked_format(settings: Config) -> str:
    """Return the name of a GPTQ config's convention for zero points: "gptq" or "gptq_v2"."""
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    version = "marlin" if settings.get("is_marlin_format") else version
    if version not in ("gptq", "gptq_v2"):
        raise unsupported("gptq", f"the format is {quoted(version)}")
    if str(words := settings.get("pack_dtype") or "int32").removeprefix("torch.") != "int32":
        raise unsupported("gptq", f"the codes are packed into {quoted(words)}")
    for key in ("rotation", "adapter"):  # GPTQModel applies these while the model runs
        if settings.get(key):
            raise unsupported("gptq", f"the config has {quoted(key)}")
    return version


def _bits_and_group_size(settings: Config) -> tuple[int, int]:
    """Return the bits of a code and the size of a group, where -1 means all input features."""
    (bits,), size = configured_sizes([settings.get("bits")]), settings.get("group_size", -1)
    if bits not in _BITS:
        raise unsupported("gptq", f"the codes have {bits} bits")
    return bits, -1 if size in (-1, None) else configured_sizes([size])[0]


def _layer(
    weights: WeightMap, codes: str, options: set[tuple[int, int]], version: str, reordered: bool
) -> Layer:
    name, zeros, scales, groups = (
        codes.removesuffix("qweight") + x for x in ("weight", "qzeros", "scales", "g_idx")
    )
    stored = [codes, zeros, scales, *([groups] if reordered or groups in weights else [])]
    kinds = "32-bit words", "32-bit words", "floating-point numbers", "integers"
    arrays = [
        of_kind(required(weights, x, codes), x, k) for x, k in zip(stored, kinds, strict=False)
    ]
    shapes, has_groups = [x.shape for x in arrays], len(stored) == 4
    fits = {}
    for bits, size in options if weights[codes].ndim == 2 and 0 not in shapes[0] else ():
        words, rows = shapes[0]
        columns = arrays[3].size if has_groups else words * 32 // bits
        size = max(1, columns) if size == -1 else size
        count = -(-columns // size)
        expected = [
            (word_count(columns, bits), rows),
            (count, word_count(rows, bits)),
            (count, rows),
        ]
        if shapes == [*expected, (columns,)][: len(shapes)]:
            # With a g_idx, or with just one group, all sizes that fit give the same weights.
            fits[bits, has_groups or count == 1 or size] = bits, columns, size
    if len(fits) != 1:
        listed = ", ".join(f"{x.rpartition('.')[2]} {weights[x].shape}" for x in stored)
        raise ShapeError(
            f"{quoted(name)} is stored as {listed}. {'Several' if fits else 'No'} bits and "
            "group_size in the quantization_config would give those shapes. Check that the config "
            "and the tensors belong to the same model."
        )
    ((bits, columns, size),) = fits.values()
    rows, decode_zeros = shapes[0][1], _unpack_plus_one if version == "gptq" else unpack
    points = wrap(UnpackedCodes(arrays[1], bits, rows, partial(decode_zeros, bits=bits)))
    layer = IntegerLayer(
        *(name, (rows, columns), bits, size, download_once(arrays[0]).T, arrays[2].T, points.T),
        groups=arrays[3] if has_groups else None,
        transposed_rows=_ROWS_PER_READ,
    )
    return Layer(name, stored, "GPTQ", layer.shape, layer.decode, f"int{bits}")


def _unpack_plus_one(words: NDArray, bits: int) -> NDArray:
    """Return the zero points of the original GPTQ format, which stores each of them minus one.

    GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one. Adding to
    whole words undoes that. Only 3-bit zero points, which can cross words, wrap around one by one.
    """
    if bits == 3:
        points: NDArray = unpack(words, bits) + 1 & 7
        return points
    return unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)
