import numpy as np

from tests.models.schemes import Sample, float4_codes, float8_codes, mxfp4, mxfp8


def config_for(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def sample(kind, codes, scales, config, expected, *bad, **more):
    tensors = {"weight": codes, "weight_scale": scales, **more}
    tensors = {f"q.{name}": x for name, x in tensors.items()}
    return Sample(tensors, config, expected, f"{kind} (ModelOpt)", "q.weight_scale", bad)


def nvfp4():
    (codes, values), scales = float4_codes(5, 48), np.abs(float8_codes(5, 3))
    factor = np.array(0.003, np.float32)
    expected = values * (scales.astype("f4") * factor).repeat(16, 1)
    mixed = config_for("MIXED_PRECISION", quantized_layers={"k": {"quant_algo": "W4A16_AWQ"}})
    bad = [
        (config_for("NVFP4_AWQ"), '"NVFP4_AWQ"'),
        (mixed, '"W4A16_AWQ"'),
        (config_for("NVFP4", group_size=-4), "where sizes belong"),
        (config_for("NVFP4", group_size=8), "has shape"),
    ]
    more = {"weight_scale_2": factor, "input_scale": factor.copy()}
    return sample("NVFP4", codes, scales, config_for("NVFP4"), expected, *bad, **more)


def fused_nvfp4():
    (codes, values), scales = float4_codes(2, 5, 48), np.abs(float8_codes(2, 5, 3))
    factors = np.float32([0.003, 0.007])
    expected = values * (scales.astype("f4") * factors[:, None, None]).repeat(16, 2)
    codes, scales, expected = (x.swapaxes(1, 2).copy() for x in (codes, scales, expected))
    tensors = {"q.up": codes, "q.up_weight_scale": scales, "q.up_weight_scale_2": factors}
    tensors["q.up_input_scale"] = np.ones((), np.float32)
    scheme = "NVFP4 (ModelOpt)"
    return Sample(tensors, config_for("NVFP4"), expected, scheme, "q.up_weight_scale", name="q.up")


def microscaled(kind, make):
    codes, scales, expected = make(5, 96)
    return sample(kind, codes, scales, config_for(kind, group_size=32), expected)


def blocks():
    codes, scales = float8_codes(8, 12), np.random.default_rng(0).random((2, 1, 3, 1), np.float32)
    expected = (codes.astype("f4").reshape(2, 4, 3, 4) * scales).reshape(8, 12)
    return sample("FP8", codes, scales, config_for("FP8_PB_WO", group_size=4), expected)


SAMPLES = {
    "nvfp4": nvfp4,
    "fused-nvfp4": fused_nvfp4,
    "mxfp4": lambda: microscaled("MXFP4", mxfp4),
    "mxfp8": lambda: microscaled("MXFP8", mxfp8),
    "fp8-blocks": blocks,
}
