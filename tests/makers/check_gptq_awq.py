"""Our GPTQ and AWQ decoders against the packing code of GPTQModel, AutoGPTQ and AutoAWQ."""

import importlib.util
from pathlib import Path

import gptqmodel
import pytest
import torch
import transformers
from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
from awq.utils.packing_utils import dequantize_gemm
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from tokenizers import Tokenizer, models

import float_array as fa
from tests.makers.tiny_models import (
    TOKENS,
    dequantized,
    logits_after_convert,
    relative_error,
    tiny_gpt2,
    tiny_llama,
)

ROWS, COLUMNS = 96, 256


def representable_layer(bits, size, shuffle=False, lowest_zero=0):
    """Return a linear layer that quantizes without error, and its scales, zeros and groups."""
    torch.manual_seed(bits)
    groups = torch.arange(COLUMNS, dtype=torch.int32) // size
    groups = groups[torch.randperm(COLUMNS)] if shuffle else groups
    grid = ROWS, COLUMNS // size
    scales = torch.randint(1, 8, grid) / 512
    zeros = torch.randint(lowest_zero, 1 << bits, grid).float()
    codes = torch.randint(0, 1 << bits, (ROWS, COLUMNS))
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros, groups


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("size", "shuffle"), [(32, False), (64, True), (-1, False)])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_weights_are_those_of_gptqmodel(bits, size, shuffle, version):
    linear, *grids = representable_layer(bits, COLUMNS if size == -1 else size, shuffle)
    config = {"bits": bits, "group_size": size, "desc_act": shuffle, "sym": False}
    layer = TorchLinear(**config, in_features=COLUMNS, out_features=ROWS, register_buffers=True)
    layer.pack_original(linear, *grids)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, gptqmodel.QuantizeConfig(**config))
    config |= {"quant_method": "gptq", "checkpoint_format": version}
    assert torch.equal(dequantized(layer.state_dict(), config), linear.weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_weights_are_those_of_autogptq(bits):
    # The package's __init__ needs an old transformers, but this module does not.
    folder = Path(importlib.util.find_spec("auto_gptq").origin).parent
    path = folder / "nn_modules/qlinear/qlinear_cuda.py"
    spec = importlib.util.spec_from_file_location("qlinear", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # AutoGPTQ cannot store a zero point of 0.
    linear, *grids = representable_layer(bits, 64, shuffle=True, lowest_zero=1)
    layer = module.QuantLinear(bits, 64, COLUMNS, ROWS, False, weight_dtype=torch.float32)
    layer.pack(linear, *grids)
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": True}
    ours = dequantized(layer.state_dict(), config)
    assert torch.equal(ours, layer(torch.eye(COLUMNS)).T) and torch.equal(ours, linear.weight)


@pytest.mark.parametrize("size", [32, 64, 128])
def test_awq_weights_are_those_of_autoawq(size):
    linear, scales, zeros, _ = representable_layer(4, size)
    config = {"quant_method": "awq", "bits": 4, "group_size": size}
    layer = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T)
    ours = dequantized(layer.state_dict(), config | {"version": "gemm"}, "float16")
    assert torch.equal(ours, dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size).T)
    assert torch.equal(ours.float(), linear.weight)
    layer = WQLinear_GEMV.from_linear(linear, 4, size, False, scales, zeros)
    assert torch.equal(dequantized(layer.state_dict(), config | {"version": "GEMV"}), linear.weight)


DYNAMIC = {r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"-:.*1\.self_attn\.o_proj": {}}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_llama, {"desc_act": True, "act_group_aware": False, "dynamic": DYNAMIC}),
        (tiny_llama, {"sym": False, "format": "gptq_v2"}),
        (tiny_gpt2, {}),
        (tiny_llama, {"method": "awq", "format": "gemm", "sym": False}),
    ],
)
def test_a_model_that_gptqmodel_quantized_gives_its_logits(make, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # GPTQModel writes logs to the working directory
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # its default fails with two cores
    vocabulary = Tokenizer(models.WordLevel({str(i): i for i in range(256)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="0", eos_token="1"
    )
    tokenizer.save_pretrained(plain := make(tmp_path / "plain"))
    config = gptqmodel.QuantizeConfig(bits=4, group_size=32, device="cpu", **options)
    model = gptqmodel.GPTQModel.load(plain, config)
    samples = torch.randint(2, 256, (4, 128)).tolist()
    model.quantize([{"input_ids": x, "attention_mask": [1] * len(x)} for x in samples])
    model.save("quantized")
    assert any(name.endswith(".qweight") for name in fa.load("quantized"))
    backend = "awq_torch" if "method" in options else "gptq_torch"
    model = gptqmodel.GPTQModel.load(
        "quantized", device="cpu", backend=backend, dtype=torch.float16
    )
    with torch.no_grad():
        expected = model(TOKENS).logits
    assert relative_error(logits_after_convert("quantized", "out"), expected) < 0.01
