"""Layers that comfy-kitchen, ComfyUI's library of kernels, quantized."""

import json

import numpy as np
import pytest
import torch
from comfy_kitchen.backends.eager import quantization as kitchen

import float_array as fa

WEIGHT = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
SCALE = torch.tensor(0.01)


def marked(kind, **tensors):
    marker = np.frombuffer(json.dumps({"format": kind}).encode(), np.uint8)
    return {f"q.{name}": x for name, x in (tensors | {"comfy_quant": marker}).items()}


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_has_the_values_of_comfyui(kind):
    codes = kitchen.quantize_per_tensor_fp8(WEIGHT, SCALE, getattr(torch, kind))
    found = fa.dequantize(marked(kind, weight=codes, weight_scale=SCALE), "float32")
    expected = kitchen.dequantize_per_tensor_fp8(codes, SCALE, torch.float32)
    assert list(found) == ["q.weight"]
    np.testing.assert_array_equal(found["q.weight"].data(), expected.numpy())


def test_nvfp4_would_pass_for_modelopts_with_wrong_values_so_its_marker_refuses_it():
    codes, scales = kitchen.quantize_nvfp4(WEIGHT, SCALE)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": SCALE}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    misread = fa.dequantize(tensors, "float32", config=config)["weight"].data()
    assert np.linalg.norm(misread - WEIGHT.numpy()) > np.linalg.norm(WEIGHT.numpy())
    for given in (None, config):
        with pytest.raises(fa.DTypeError, match=r"nvfp4 \(ComfyUI\)"):
            fa.dequantize(marked("nvfp4", **tensors), config=given)
