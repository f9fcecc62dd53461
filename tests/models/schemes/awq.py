from functools import partial

import numpy as np

from tests.models.schemes import Sample
from tests.models.schemes.words import pack, random_codes, random_scales


def interleaved(codes):
    return pack(codes.reshape(-1, 4, 2).transpose(0, 2, 1).reshape(codes.shape), 4)


def awq(version="gemm", size=32, rows=40, columns=160):
    codes, zeros = random_codes(4, rows, columns), random_codes(4, rows, columns // size)
    scales = random_scales(*zeros.shape)
    if version == "gemm":
        stored = interleaved(codes.T), interleaved(zeros.T), scales.T.copy()
    else:
        padding = (0, 0), (0, -zeros.shape[1] % (1024 // size))
        stored = pack(codes, 4), pack(np.pad(zeros, padding), 4), np.pad(scales, padding)
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": version}
    bad = [
        (config | {"version": "gemv_fast"}, '"gemv_fast"'),
        (config | {"version": "marlin"}, '"marlin"'),
        (config | {"backend": "llm-awq"}, '"llm-awq"'),
        (config | {"bits": 3}, '"3" bits'),
        (config | {"version": "gemv" if version == "gemm" else "gemm"}, "shape"),
        (config | {"quant_method": "gptq"}, "shapes"),
    ]
    expected = (codes.astype("f4") - zeros.repeat(size, 1)) * scales.repeat(size, 1)
    tensors = dict(zip(("q.qweight", "q.qzeros", "q.scales"), stored, strict=True))
    return Sample(tensors, config, expected, "AWQ", "q.scales", bad)


SAMPLES = {"gemm": awq, "gemv": partial(awq, "gemv")}
