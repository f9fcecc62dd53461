"""Models that NVIDIA's ModelOpt quantized and exported, against its own dequantization."""

import json
from copy import deepcopy

import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file

import float_array as fa
from float_array.models.quant.schemes import find_layers

SIZES = {"vocab_size": 40, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


def export(folder, recipe, architecture="LlamaForCausalLM", **more):
    """Export a quantized random model to `folder/small`, and return its unquantized weights."""
    torch.manual_seed(0)
    cls = getattr(transformers, architecture)
    model = cls(cls.config_class(architectures=[architecture], **SIZES, **more))
    model.save_pretrained(folder / "plain")
    mtq.quantize(model, deepcopy(recipe), lambda x: x(torch.arange(40).reshape(2, 20)))
    export_hf_checkpoint(model, torch.float32, export_dir=folder / "small")
    return fa.load(folder / "plain")


def by_modelopt(stored, layer):
    codes, scales, *factor = (stored[name] for name in layer.stored)
    kind, options = layer.scheme.split()[0], {"scale": scales}
    if kind == "NVFP4":
        size = layer.shape[-1] // scales.shape[-1]
        options |= {"double_scale": factor[0], "block_sizes": {-1: size}}
    elif kind == "MXFP4":
        options = {"scale": scales.reshape(-1, 1), "block_sizes": {-1: 32}}
    elif scales.ndim == 4:
        options = {"scale": scales.squeeze(), "block_sizes": {-1: 128, -2: 128}}
    elif scales.ndim == 1:
        options = {"scale": scales[:, None]}
    packed = getattr(qtensor, f"{kind}QTensor")(torch.Size(layer.shape), torch.float32, codes)
    return packed.dequantize(**options).numpy()


def check(folder, plain, kinds, exactly=True):
    small = fa.load(folder / "small")
    layers, found = find_layers(small), fa.dequantize(small, "float32")
    assert {layer.scheme for layer in layers} == {f"{kind} (ModelOpt)" for kind in kinds}
    assert sorted(found) == sorted(plain)
    for name, x in plain.items():  # a wrong layout would give an error of about 1.4
        assert np.linalg.norm(found[name].data() - x.data()) <= 0.15 * np.linalg.norm(x.data())
    stored = load_file(folder / "small/model.safetensors")
    for layer in layers if exactly else ():
        np.testing.assert_array_equal(found[layer.name].data(), by_modelopt(stored, layer))
    return found


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("NVFP4_DEFAULT_CFG", "NVFP4"),
        ("W4A16_NVFP4_CFG", "NVFP4"),
        ("W4A8_NVFP4_FP8_CFG", "NVFP4"),
        ("MXFP4_DEFAULT_CFG", "MXFP4"),
        ("W4A8_MXFP4_FP8_CFG", "MXFP4"),
        ("MXFP8_DEFAULT_CFG", "MXFP8"),
        ("FP8_DEFAULT_CFG", "FP8"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "FP8"),
        ("INT8_WEIGHT_ONLY_CFG", "INT8"),
    ],
)
def test_the_values_are_those_of_modelopt(recipe, kind, tmp_path):
    check(tmp_path, export(tmp_path, getattr(mtq, recipe)), [kind])


@pytest.mark.parametrize("only_side_file", [False, True])
def test_mixed_precision_with_a_quantized_cache_becomes_a_plain_folder(only_side_file, tmp_path):
    recipe = deepcopy(mtq.NVFP4_DEFAULT_CFG)
    for part in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        recipe["quant_cfg"].append({"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": fp8})
    recipe["quant_cfg"] += mtq.FP8_AFFINE_KV_CFG["quant_cfg"]
    plain, path = export(tmp_path, recipe), tmp_path / "small/config.json"
    config = json.loads(path.read_text())
    assert config.pop("quantization_config")["quant_algo"] == "MIXED_PRECISION"
    if only_side_file:
        path.write_text(json.dumps(config))
    found = check(tmp_path, plain, ["NVFP4", "FP8"])
    fa.save(found, tmp_path / "out", side_files_from=tmp_path / "small")
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    auto = transformers.AutoModelForCausalLM
    _, report = auto.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_separate_and_stacked_experts_are_close_to_the_original(family, recipe, tmp_path):
    plain = export(tmp_path, getattr(mtq, recipe), f"{family}ForCausalLM", **EXPERTS)
    check(tmp_path, plain, [recipe.split("_")[0]], exactly=family == "Mixtral")


def test_a_model_with_smoothed_inputs_is_refused_by_its_name(tmp_path):
    export(tmp_path, mtq.INT8_SMOOTHQUANT_CFG)
    with pytest.raises(fa.DTypeError, match="W8A8_SQ_PER_CHANNEL"):
        fa.dequantize(fa.load(tmp_path / "small"))
