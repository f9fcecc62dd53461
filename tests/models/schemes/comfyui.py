import numpy as np

from tests.models.schemes import FP8, Sample, float8_codes

CONFIG = {"quant_method": "fp8"}


def marked():
    codes, scale = float8_codes(6, 10), np.array(0.3, np.float32)
    marker = np.frombuffer(b'{"format": "float8_e4m3fn"}', np.uint8)
    tensors = {"q.weight": codes, "q.weight_scale": scale, "q.comfy_quant": marker}
    return Sample(tensors, CONFIG, codes.astype("f4") * scale, "FP8 (ComfyUI)", "q.weight_scale")


def older():
    codes, scale = float8_codes(6, 10), np.array(0.3, np.float32)
    tensors = {"q.weight": codes, "q.scale_weight": scale, "q.scale_input": np.ones(1, "f4")}
    tensors["q.scaled_fp8"] = np.zeros(2, FP8)
    return Sample(tensors, CONFIG, codes.astype("f4") * scale, "FP8 (ComfyUI)", "q.scale_weight")


SAMPLES = {"marked": marked, "older": older}
