import numpy as np

from tests.models.schemes import Sample, float4_codes, float8_codes, mxfp4, mxfp8


def config_for(form, **layer):
    group = {"targets": ["Linear"], "weights": layer}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": group}}


def sample(kind, tensors, config, expected, *bad):
    tensors = {f"q.{name}": x for name, x in tensors.items()}
    return Sample(tensors, config, expected, f"{kind} (compressed-tensors)", "q.weight_scale", bad)


def int4():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(16, size=(5, 48), dtype=np.uint8), rng.random((5, 3), np.float32)
    words = (codes[:, 1::2] << 4 | codes[:, ::2]).view(np.int32)
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_shape": np.array([5, 48])}
    config = config_for("pack-quantized", num_bits=4, group_size=16)
    bad = config_for("pack-quantized", num_bits=8, group_size=16), "No layout"
    return sample("INT4", tensors, config, (codes - np.float32(8)) * scales.repeat(16, 1), bad)


def nvfp4():
    (codes, values), scales = float4_codes(5, 48), np.abs(float8_codes(5, 3))
    factor = np.float32([700])
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": factor}
    tensors["input_global_scale"] = np.float32([3])
    layer = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
    config = config_for("nvfp4-pack-quantized", **layer)
    expected = values * (scales.astype("f4") / factor).repeat(16, 1)
    asymmetric = config_for("nvfp4-pack-quantized", symmetric=False), "zero points"
    other = config_for("mxfp4-pack-quantized"), r"weight_scale\" has shape"
    return sample("NVFP4", tensors, config, expected, asymmetric, other)


def microscaled4():
    codes, scales, expected = mxfp4(5, 96)
    config = config_for("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32)
    bad = config_for("mxfp6-pack-quantized"), '"mxfp6-pack-quantized"'
    return sample("MXFP4", {"weight_packed": codes, "weight_scale": scales}, config, expected, bad)


def microscaled8():
    codes, scales, expected = mxfp8(5, 96)
    config = config_for("mxfp8-quantized", num_bits=8, type="float", group_size=32)
    return sample("MXFP8", {"weight": codes, "weight_scale": scales}, config, expected)


SAMPLES = {"int4": int4, "nvfp4": nvfp4, "mxfp4": microscaled4, "mxfp8": microscaled8}
