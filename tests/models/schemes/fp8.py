import numpy as np

from tests.models.schemes import Sample, float8_codes, mxfp8


def blocks():
    codes, scales = float8_codes(6, 10), np.random.default_rng(0).random((2, 3), np.float32)
    config = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    expected = codes.astype("f4") * scales.repeat(4, 0).repeat(4, 1)[:6, :10]
    bad = [(config | {"weight_block_size": "big"}, "where sizes belong")]
    tensors = {"q.weight": codes, "q.weight_scale_inv": scales}
    return Sample(tensors, config, expected, "FP8", "q.weight_scale_inv", bad)


def microscaled():
    codes, scales, expected = mxfp8(5, 96)
    tensors = {"q.weight": codes, "q.weight_scale_inv": scales}
    bad = [({"quant_method": "fp8", "weight_block_size": [1, 32]}, "holds uint8")]
    return Sample(tensors, {"quant_method": "mxfp8"}, expected, "MXFP8", "q.weight_scale_inv", bad)


def mistral():
    codes, scale = float8_codes(6, 10), np.array(0.3, np.float32)
    names = ["qscale_weight", "qscale_act", *(f"{x}_fake_quantizer.qscale_act" for x in "qkv")]
    tensors = {"q.weight": codes} | {f"q.{name}": scale.copy() for name in names}
    config = {"qformat_weight": "fp8_e4m3"}
    return Sample(tensors, config, codes.astype("f4") * scale, "FP8", "q.qscale_weight")


SAMPLES = {"blocks": blocks, "mxfp8": microscaled, "mistral": mistral}
