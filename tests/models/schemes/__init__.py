"""Sample layers for the suite in test_schemes.py: one module for each row of `DECODERS`.

A module has the row's name, and a dict `SAMPLES` of functions that each return a `Sample`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn


class Sample(NamedTuple):
    """One quantized layer, and the weight that it stands for."""

    tensors: dict[str, np.ndarray]  # the names start with "q."
    config: dict[str, Any] | None  # the quantization_config
    expected: np.ndarray  # float32
    scheme: str
    scales: str  # the name of the tensor of scales
    bad_configs: Sequence[tuple[dict[str, Any], str]] = ()  # each with a pattern for its error
    name: str = "q.weight"  # of the dequantized weight


def float8_codes(*shape):
    return (np.random.default_rng(0).standard_normal(shape) * 50).astype(FP8)


def float4_codes(*shape):
    """Return random E2M1 codes packed into bytes, and their values as ml_dtypes defines them."""
    codes = np.random.default_rng(1).integers(16, size=shape, dtype=np.uint8)
    return codes[..., 1::2] << 4 | codes[..., ::2], codes.view(ml_dtypes.float4_e2m1fn).astype("f4")


def exponents(*shape):
    """Return random E8M0 scales as bytes, and their values."""
    powers = np.random.default_rng(2).integers(-12, 3, shape)
    return (powers + 127).astype(np.uint8), np.exp2(powers).astype(np.float32)


def mxfp4(*shape):
    """Return the codes, the scales and the values of a random MXFP4 weight."""
    (codes, values), (stored, scales) = (
        float4_codes(*shape),
        exponents(*shape[:-1], shape[-1] // 32),
    )
    return codes, stored, values * scales.repeat(32, -1)


def mxfp8(*shape):
    """Return the codes, the scales and the values of a random MXFP8 weight."""
    codes, (stored, scales) = float8_codes(*shape), exponents(*shape[:-1], shape[-1] // 32)
    return codes, stored, codes.astype("f4") * scales.repeat(32, -1)
