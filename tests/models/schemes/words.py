"""Random integer codes, and a packer for them that works one bit at a time."""

import numpy as np


def random_codes(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(1 << bits, size=shape, dtype=np.uint8)


def random_scales(*shape, dtype="float16"):
    return np.random.default_rng(shape).uniform(-0.1, 0.1, shape).astype(dtype)


def pack(codes, bits):
    """Pack the last axis into int32 words, lowest bit first, padded as the makers pad it."""
    padding = -codes.shape[-1] % (32 if 32 % bits else 32 // bits)
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, padding)])
    stream = (codes[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(
        *codes.shape[:-1], -1
    )
    return np.ascontiguousarray(np.packbits(stream, -1, bitorder="little")).view(np.int32)
