"""MXFP4, NVFP4 and MXFP8 against transformers and compressed-tensors. See also tests/makers."""

import json

import numpy as np
import pytest

import float_array as fa
from float_array.models.quant.schemes import find_layers
from tests.models.adapters import logits
from tests.models.libraries import skip_without_torch
from tests.models.schemes import comfyui, deepseek, float8_codes, modelopt, mxfp4, mxfp8
from tests.platforms import optional
from tests.support import same_bits, same_weights

SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.slow
def test_gpt_oss_has_the_tensors_that_transformers_dequantizes(tmp_path):
    transformers = optional("transformers")
    cls = transformers.GptOssForCausalLM
    cls(cls.config_class(num_local_experts=4, **SIZES)).bfloat16().save_pretrained(tmp_path / "a")
    tensors = dict(plain := fa.load(tmp_path / "a"))
    for name in plain.select("*experts.*_proj"):
        experts, inputs, outputs = tensors.pop(name).shape
        codes, tensors[f"{name}_scales"], _ = mxfp4(experts, outputs, inputs)
        tensors[f"{name}_blocks"] = codes.reshape(experts, outputs, -1, 16)
    fa.save(tensors, tmp_path / "small")
    config = plain.description.config | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "small/config.json").write_text(json.dumps(config))
    how = transformers.Mxfp4Config(dequantize=True)
    theirs = cls.from_pretrained(tmp_path / "small", quantization_config=how)
    ours = fa.dequantize(fa.load(tmp_path / "small"))
    same_weights(ours, fa.WeightMap(theirs.state_dict()))
    fa.save(ours, tmp_path / "out", side_files_from=tmp_path / "small")
    same_bits(logits(cls.from_pretrained(tmp_path / "out").float()), logits(theirs.float()))


@pytest.mark.slow
def test_deepseek_and_mxfp8_have_the_values_of_transformers(tmp_path):
    skip_without_torch()
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def theirs(codes, scales):
        arrays = fa.to_torch({"codes": codes.copy(), "scales": scales.copy()}).values()
        return Fp8Dequantize(None)._dequantize_one(*arrays, torch.float32).numpy()

    sample, (codes, scales, _) = deepseek.experts(), mxfp8(4, 64)
    found = fa.dequantize(sample.tensors, "float32", config=sample.config)
    same_bits(found["q.weight"], theirs(*sample.tensors.values()))
    stored = {"weight": codes, "weight_scale_inv": scales}
    found = fa.dequantize(stored, "float32", config={"quant_method": "mxfp8"})
    same_bits(found["weight"], theirs(codes, scales))

    # DeepSeek's conversion script stores the same bytes with torch's float4 dtype.
    skip_without_torch()
    from safetensors.torch import save_file

    codes, scales = (torch.from_numpy(x.view(np.uint8)) for x in sample.tensors.values())
    packed = {"q.weight": codes.view(torch.float4_e2m1fn_x2), "q.scale": scales}
    save_file(packed, tmp_path / "x.safetensors")
    found = fa.dequantize(fa.load(tmp_path / "x.safetensors"), "float32", config=sample.config)
    same_bits(found["q.weight"], sample.expected)


@pytest.mark.slow
def test_a_model_that_mixes_formats_has_the_values_of_compressed_tensors(tmp_path):
    skip_without_torch()
    import torch
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).bfloat16()
    presets = {"NVFP4A16": "mlp.(up|gate)", "MXFP4A16": "mlp.down", "MXFP8A16": "attn.[qk]"}
    groups = {x: ct.preset_name_to_scheme(x, [f"re:.*{part}_proj"]) for x, part in presets.items()}
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
    groups["int4"] = {"targets": ["re:.*v_proj"], "weights": int4}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups))
    for module in (x for x in model.modules() if hasattr(x, "weight_scale")):
        how, factor = module.quantization_scheme.weights, None
        low, high = module.weight.data.unflatten(1, (-1, how.group_size)).aminmax(dim=-1)
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        module.weight_scale.data.copy_(calculate_qparams(low, high, how, factor)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    small = fa.load(tmp_path)
    assert {x.scheme.split()[0] for x in find_layers(small)} == {"NVFP4", "MXFP4", "MXFP8", "INT4"}
    theirs = fa.WeightMap(model.state_dict())
    same_weights(fa.dequantize(small), {x: theirs[x] for x in theirs if x.endswith(".weight")})


def test_deepseek_v4_names_its_experts_dtype_beside_the_quantization_config(tmp_path):
    sample, dense = deepseek.experts(), float8_codes(6, 10)
    fa.save(sample.tensors | {"k.weight": dense, "k.scale": np.uint8([[128]])}, tmp_path)
    config = {"expert_dtype": sample.config.pop("expert_dtype"), "depth": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": sample.config})
    )
    found = fa.dequantize(fa.load(tmp_path), "float32")
    same_weights(found, {"q.weight": sample.expected, "k.weight": 2 * dense.astype("f4")})
    assert found.description.config == {"depth": 1}


def test_nvfp4_without_a_config_is_refused_because_its_packing_is_unknown():
    with pytest.raises(fa.DTypeError, match=r'"NVFP4".*config='):
        fa.dequantize(modelopt.nvfp4().tensors)


@pytest.mark.parametrize("extra", ["pre_quant_scale", "svdquant_lora_a", "weight_g_idx"])
def test_a_layer_with_a_parameter_that_its_scheme_does_not_use_is_refused(extra):
    sample = modelopt.nvfp4()
    with pytest.raises(fa.DTypeError, match=rf'depends on "q\.{extra}"'):
        fa.dequantize(sample.tensors | {f"q.{extra}": np.ones(48, "f4")}, config=sample.config)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("in_metadata", [False, True])
def test_comfyuis_block_formats_are_refused_even_with_modelopts_config(name, in_metadata):
    sample, entry = modelopt.SAMPLES[name](), {"format": name}
    marker = {"q.comfy_quant": np.frombuffer(json.dumps(entry).encode(), np.uint8)}
    weights = fa.WeightMap(sample.tensors | ({} if in_metadata else marker))
    if in_metadata:
        weights.metadata["_quantization_metadata"] = json.dumps({"layers": {"q": entry}})
    for config in (None, sample.config):
        with pytest.raises(fa.DTypeError, match=rf"{name} \(ComfyUI\)"):
            fa.dequantize(weights, config=config)


def test_comfyui_also_scales_the_wider_weights_of_a_scaled_file():
    wide = {"k.weight": np.ones((2, 2), "f4"), "k.scale_weight": np.float32([3])}
    sample = comfyui.older()
    found = fa.dequantize(sample.tensors | wide, "float32")
    same_weights(found, {"q.weight": sample.expected, "k.weight": np.full((2, 2), 3, "f4")})


def test_extreme_scales_give_subnormals_nan_or_an_error_that_names_the_weight():
    def opened(exponent, dtype):
        stored = {"q.weight": np.full((1, 16), 0x22, "i1"), "q.scale": np.uint8([[exponent]])}
        return fa.dequantize(stored, dtype, config=deepseek.experts().config)["q.weight"].data()

    assert (opened(0, "float32") == 2.0**-127).all() and np.isnan(opened(255, "float32")).all()
    with pytest.raises(OverflowError, match=r"q\.weight"):
        opened(150, "float16")


def test_transposed_experts_that_span_many_blocks_are_saved_correctly(tmp_path):
    codes, scales, expected = mxfp4(2, 700, 832)
    fa.save({"up_blocks": codes.reshape(2, 700, -1, 16), "up_scales": scales}, tmp_path / "in")
    found = fa.dequantize(fa.load(tmp_path / "in"), "float32")
    fa.save(found, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["up"], expected.swapaxes(1, 2))
    same_bits(found["up"][:, 33:801, 5:], expected.swapaxes(1, 2)[:, 33:801, 5:])
