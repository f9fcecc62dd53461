"""AWQ, as AutoAWQ stores it: weight = (code - zero point) * scale, with 4-bit codes.

The GEMM version stores a layer transposed, and packs both codes and zero points along the output
features, in an interleaved order. The GEMV version packs both along the input features, in order.
"""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from float_array._runtime.messages import quoted
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.regions import Region
from float_array.errors import ShapeError
from float_array.hf.config import Config
from float_array.kernels.integers import repack_awq, unpack, unpack_awq
from float_array.models.quant.downloaded import download_once
from float_array.models.quant.integers import IntegerLayer, UnpackedCodes, of_kind
from float_array.models.quant.layer import Layer, configured_sizes, required, unsupported
from float_array.models.quant.linear import in_model_layout
from float_array.sources.base import ReadGenerator, Source
from float_array.weights.weight_map import WeightMap

_ROWS_PER_READ = 1024

# In some models, such as Falcon and MPT, AWQ divides the output of the activation function by this
# tensor. The unquantized architecture has no such step.
_SCALED_ACTIVATION = re.compile(r"(^|\.)(act|act_fn|activation|activation_fn|gelu_impl)\.scales$")


def find(weights: WeightMap, code_names: list[str], settings: Config) -> Iterator[Layer]:
    """Yield the layers of an AWQ model. Raises DTypeError for a version such as "gemv_fast"."""
    keys = "version", "checkpoint_format", "format"  # AutoAWQ writes the first, GPTQModel the rest
    versions = {str(settings[key]).lower() for key in keys if settings.get(key)} or {"gemm"}
    if str(settings.get("backend")).lower() == "llm-awq":
        versions = {"llm-awq"}
    if (version := min(versions)) not in ("gemm", "gemv") or len(versions) > 1:
        raise unsupported("awq", f"the version is {quoted(' and '.join(sorted(versions)))}")
    if (bits := settings.get("bits", 4)) != 4:
        raise unsupported("awq", f"the codes have {quoted(bits)} bits")
    if scaled := next(filter(_SCALED_ACTIVATION.search, weights), None):
        raise unsupported("awq", f"{quoted(scaled)} scales the output of an activation function")
    size = settings.get("group_size", 128)
    size = None if size == -1 else configured_sizes([size])[0]
    for codes in code_names:
        if codes.rpartition(".")[2] == "qweight":
            yield in_model_layout(weights, _layer(weights, codes, size, version == "gemm"))


def _layer(weights: WeightMap, codes: str, size: int | None, is_gemm: bool) -> Layer:
    name, *stored = (codes.removesuffix("qweight") + x for x in ("weight", "qzeros", "scales"))
    words = of_kind(weights[codes], codes, "32-bit words")
    if words.ndim != 2 or not words.size or (is_gemm and words.shape[0] % 8):
        raise ShapeError(
            f"{quoted(codes)} has shape {words.shape}, which is not that of an AWQ layer. Check "
            "that the config and the tensors belong to the same model."
        )
    rows, columns = (words.shape[0], 8 * words.shape[1])[:: -1 if is_gemm else 1]
    size = size or columns
    count = -(-columns // size)
    if is_gemm:
        shapes = (count, rows // 8), (count, rows)
    else:  # GEMV pads each row of zero points and scales to cover a multiple of 1,024 columns
        step = max(1, 128 // size)
        width = -(-count // (8 * step)) * step
        shapes = (rows, width), (rows, 8 * width)
    zeros = of_kind(required(weights, stored[0], codes, shapes[0]), stored[0], "32-bit words")
    scales = required(weights, stored[1], codes, shapes[1])
    of_kind(scales, stored[1], "floating-point numbers")
    with_arrays = partial(IntegerLayer, name, (rows, columns), 4, size)
    if is_gemm:
        points = wrap(UnpackedCodes(zeros, 4, rows, unpack_awq))
        repacked = wrap(_Repacked(download_once(words)))
        layer = with_arrays(repacked.T, scales.T, points.T, transposed_rows=_ROWS_PER_READ)
    else:
        points = wrap(UnpackedCodes(zeros, 4, count, partial(unpack, bits=4)))
        layer = with_arrays(words, scales, points)
    return Layer(name, [codes, *stored], "AWQ", layer.shape, layer.decode, "int4")


class _Repacked(Source):
    """A lazy source of the GEMM version's codes, packed along the input features as in GPTQ."""

    def __init__(self, words: BaseFloatArray) -> None:
        self._words, (inputs, width) = words._fa_source, words.shape
        super().__init__((inputs // 8, 8 * width), np.dtype(np.uint32), [self._words])

    def read(self, region: Region) -> ReadGenerator:
        inputs, outputs = region
        first, last = outputs.start // 8, -(-outputs.stop // 8)
        words = yield self._words, (slice(8 * inputs.start, 8 * inputs.stop), slice(first, last))
        return repack_awq(words)[:, outputs.start - 8 * first : outputs.stop - 8 * first]
