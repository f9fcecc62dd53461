from functools import partial

import numpy as np

from tests.models.schemes import Sample, float4_codes, float8_codes, mxfp4, mxfp8
from tests.models.schemes.words import pack, random_codes, random_scales


def affine(bits=4, size=64, shape=(12, 192)):
    codes, grid = random_codes(bits, *shape), (*shape[:-1], shape[-1] // size)
    scales, biases = random_scales(2, *grid, dtype="bfloat16")
    tensors = {"q.weight": pack(codes, bits).view("u4"), "q.scales": scales, "q.biases": biases}
    expected = codes * scales.astype("f4").repeat(size, -1) + biases.astype("f4").repeat(size, -1)
    config = {"bits": bits, "group_size": size}
    bad = [
        (config | {"mode": "ternary"}, '"ternary"'),
        (config | {"bits": 7}, "7 bits"),
        (config | {"mode": "nvfp4"}, "nvfp4"),
        (config | {"q": {"bits": bits, "group_size": 16}}, "shape"),
    ]
    return Sample(tensors, config, expected, "MLX", "q.scales", bad)


def small_floats(mode, bits, make):
    codes, scales, expected = make(2, 6, 64)
    tensors = {"q.weight": codes.view("u4"), "q.scales": scales}
    config = {"bits": bits, "group_size": 32, "mode": mode}
    return Sample(tensors, config, expected, "MLX", "q.scales")


def nvfp4():
    (codes, values), scales = float4_codes(2, 6, 64), float8_codes(2, 6, 4)
    largest = np.float32([3, 0.7])
    tensors = {
        "q.weight": codes.view("u4"),
        "q.scales": scales.view("u1"),
        "q.global_scale": largest,
    }
    expected = values * (scales.astype("f4") * (largest / 2688)[:, None, None]).repeat(16, -1)
    return Sample(
        tensors, {"bits": 4, "group_size": 16, "mode": "nvfp4"}, expected, "MLX", "q.scales"
    )


SAMPLES = {
    "4-bit": affine,
    "6-bit-experts": partial(affine, 6, 32, (3, 5, 96)),
    "mxfp4": partial(small_floats, "mxfp4", 4, mxfp4),
    "mxfp8": partial(small_floats, "mxfp8", 8, mxfp8),
    "nvfp4": nvfp4,
}
