import json
from functools import partial
from math import prod

import numpy as np

from float_array.models.quant.bitsandbytes import TABLES
from tests.models.schemes import Sample
from tests.models.schemes.words import random_codes, random_scales


def four_bit(kind="nf4", nested=False, shape=(12, 128), storage="uint8"):
    """The tables themselves are compared with bitsandbytes in tests/makers."""
    codes, count = random_codes(4, prod(shape) + prod(shape) % 2), -(-prod(shape) // 64)
    scales = random_scales(count, dtype="float32")
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float16", "shape": shape}
    parts = {"absmax": scales, "quant_map": TABLES[kind]}
    if nested:
        state |= {"nested_blocksize": 16, "nested_dtype": "float32", "nested_offset": 0.25}
        table, outer = (
            np.linspace(-1, 1, 256, dtype="f4"),
            random_scales(-(-count // 16), dtype="f4"),
        )
        parts |= {
            "absmax": random_codes(8, count),
            "nested_quant_map": table,
            "nested_absmax": outer,
        }
        scales = table[parts["absmax"]] * outer.repeat(16)[:count] + np.float32(0.25)
    parts[f"quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), "u1")
    tensors = {"q.weight": (codes[::2] << 4 | codes[1::2]).view(storage)[:, None]}
    tensors |= {f"q.weight.{name}": x for name, x in parts.items()}
    expected = (TABLES[kind][codes] * scales.repeat(64)[: len(codes)])[: prod(shape)].reshape(shape)
    config = None if nested else {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return Sample(tensors, config, expected, "bitsandbytes", "q.weight.absmax")


def int8():
    codes, scales = random_codes(8, 12, 70).view(np.int8), random_scales(12, dtype="float32")
    tensors = {"q.weight": codes, "q.SCB": scales, "q.weight_format": np.zeros((), np.uint8)}
    expected = codes * scales[:, None] * np.float32(1 / 127)
    return Sample(tensors, {"quant_method": "bitsandbytes"}, expected, "bitsandbytes", "q.SCB")


SAMPLES = {
    "nf4-nested": partial(four_bit, nested=True),
    "fp4-in-bfloat16": partial(four_bit, "fp4", storage="bfloat16"),
    "nf4-odd-rows": partial(four_bit, shape=(33, 7)),
    "int8": int8,
}
