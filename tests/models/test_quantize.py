import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.hf.config import with_config
from float_array.models.quant.quantize import SCHEMES
from tests.models.libraries import skip_without_torch
from tests.support import PATIENCE, run_python, same_bits, same_weights

UP = "model.layers.0.mlp.up_proj.weight"
DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32, np.float64]


def noise(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / 50).astype(dtype)


def model(*modules, **config):
    weights = fa.WeightMap({f"{x}.weight": noise(4, 128, seed=i) for i, x in enumerate(modules)})
    return with_config(weights, config or None)


def quantized_modules(weights):
    return [name.removesuffix(".weight_scale") for name in weights if name.endswith("_scale")]


def settings(weights):
    return weights.description.config["quantization_config"]


def assert_nearest(values, scheme, group_size=32):
    """Each value must be within half a step of its code, where the scales give the step."""
    result = fa.quantize({UP: values}, scheme, group_size=group_size)
    scales = result[f"{UP}_scale"].data().astype(np.float64)
    assert (scales > 0).all()
    rows, columns = values.shape
    height, width = {"fp8-block": (128, 128), "int4": (1, group_size)}.get(scheme, (1, columns))
    step = scales.repeat(height, 0).repeat(width, 1)[:rows, :columns]
    exact = values.astype(np.float64)
    if "fp8" in scheme:
        step = np.maximum(abs(exact) / 8, step / 512)
    error = abs(fa.dequantize(result, "float64")[UP].data() - exact)
    # A bfloat16 scale that was rounded down clips the largest value slightly.
    assert (error <= step * 0.5001 + abs(exact) / 120 * (abs(exact) > 7 * step)).all()
    return result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_are_rounded_to_the_nearest_code_with_ragged_blocks(scheme, dtype):
    result = assert_nearest(noise(150, 165, dtype=dtype), scheme, group_size=55)
    assert result[f"{UP}_scale"].dtype == (np.float32 if dtype == np.float64 else dtype)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_tiny_and_huge_rows_get_usable_scales(scheme, dtype):
    info, unit = ml_dtypes.finfo(dtype), np.linspace(-1, 1, 64)
    for size in 0, info.smallest_subnormal, 700 * info.smallest_subnormal, info.tiny, 6e4 / 2:
        assert_nearest((unit * float(size)).astype(dtype)[None], scheme)
    result = fa.quantize({UP: (unit * float(info.max)).astype(dtype)[None]}, scheme, group_size=32)
    assert np.isfinite(fa.dequantize(result, dtype)[UP].data().astype(np.float32)).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_region_of_a_large_layer_equals_that_region_of_the_whole(scheme):
    rng, values = np.random.default_rng(0), noise(700, 1600, dtype=ml_dtypes.bfloat16)
    assert_nearest(values, scheme)
    for array in (
        fa.quantize({UP: values}, scheme, group_size=32).select("*[dt]", "*_scale").values()
    ):
        whole = pickle.loads(pickle.dumps(array)).data()
        for _ in range(6):
            key = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in array.shape)
            same_bits(array[key].data(), whole[key])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_value_that_is_not_finite_fails_the_save_and_names_its_layer(scheme, bad, tmp_path):
    values = noise(4, 128, dtype=np.float16)
    values[2, 77] = bad
    lazy = fa.quantize({UP: values}, scheme)
    with pytest.raises(OverflowError, match=r"up_proj.weight.* NaN or infinity"):
        fa.save(lazy, tmp_path / "out")
    assert not [*tmp_path.rglob("*.*")]


def test_a_layer_that_does_not_fit_its_groups_is_named_with_a_size_that_fits_all():
    weights = {"a.weight": noise(4, 1536), UP: noise(4, 576)}
    with pytest.raises(fa.ShapeError, match=r"up_proj.weight.* 576 columns.*group size of 64"):
        fa.quantize(weights, "int4")
    assert fa.quantize(weights, "int4", group_size=64)[f"{UP}_scale"].shape == (4, 9)


def test_a_tiny_group_size_is_not_suggested():
    with pytest.raises(fa.ShapeError, match=r'No size above 4 fits every layer. Use "int8"'):
        fa.quantize({"a.weight": noise(4, 128), UP: noise(4, 100)}, "int4")


def test_bad_arguments_are_refused():
    for scheme, size in ("fp4", 128), (None, 128), ("int4", 0), ("int4", 1.5), ("int4", True):
        with pytest.raises(ValueError, match=r"unknown|positive integer"):
            fa.quantize(model("a"), scheme, group_size=size)
    with pytest.raises(ValueError, match=r"typo.* matches none"):
        fa.quantize(model("a"), "fp8", ignore=["typo*"])
    with pytest.raises(fa.DTypeError, match=r"a.weight.* is ignored"):
        fa.quantize(model("a"), "fp8", ignore="*")
    with pytest.raises(fa.DTypeError, match="already has"):
        fa.quantize(model("a") | {"a.weight_scale": noise(1)}, "fp8")


def test_only_the_linear_layers_of_the_language_model_are_quantized_by_default():
    linear = ["self_attn.kv_a_proj_with_mqa", "mlp.experts.0.gate_proj", "mlp.shared_expert.fc1"]
    others = ["mlp.gate", "mlp.shared_expert_gate", "mlp.router.layer", "shared_head.head"]
    linear, others = ([f"model.layers.0.{x}" for x in names] for names in (linear, others))
    others += ["model.embed_tokens", "lm_head", "model.positions", "visual.blocks.0.attn.qkv"]
    weights = model(*linear, *others, model_type="any")
    weights |= {"model.layers.0.norm.weight": noise(8), "model.layers.0.A_log": noise(4, 128)}
    result = fa.quantize(weights, "fp8")
    assert quantized_modules(result) == linear
    for name in [*weights][len(linear) :]:
        same_bits(result[name], weights[name])


def test_ignore_adds_to_the_defaults_and_matches_tensors_modules_and_parents():
    weights = model(*[f"h.{i}.mlp.fc{k}" for i in range(3) for k in (1, 2)], "wte", model_type="x")
    result = fa.quantize(weights, "int8", ignore=["h.0", "*.1.mlp.fc2", "h.2.*1.weight", "lm_head"])
    assert quantized_modules(result) == ["h.1.mlp.fc1", "h.2.mlp.fc2"]
    assert quantized_modules(fa.quantize(weights, "int8", ignore="h.{0..1}.*"))[0] == "h.2.mlp.fc1"


def test_a_layer_that_is_tied_to_an_embedding_stays_and_tied_layers_stay_tied():
    weights = model("wte", "a")
    result = fa.quantize(
        weights | {"out.weight": weights["wte.weight"], UP: weights["a.weight"]}, "fp8"
    )
    assert "out.weight_scale" not in result and result[UP] is result["a.weight"]


def test_models_that_their_library_could_not_load_are_refused():
    gpt2 = {"h.0.attn.c_attn.weight": noise(128, 384), "h.0.attn.c_proj.weight": noise(128, 128)}
    for weights, reason in [
        (gpt2, "Conv1D"),
        (model("h.0.attn.c_proj", model_type="gpt2"), "Conv1D"),
        (model("h.0.fc", text_config={"model_type": "llama4_text"}), "llama4_text"),
        (model("h.0.fc", model_type="nomic_bert"), "nomic_bert"),
        (model("h.0.fc", _diffusers_version="1"), "diffusers"),
    ]:
        with pytest.raises(fa.DTypeError, match=reason):
            fa.quantize(weights, "fp8")
    with pytest.raises(fa.DTypeError, match="packed into integers"):
        fa.quantize(model("h.0.fc", model_type="falcon"), "int8")
    with pytest.raises(fa.DTypeError, match="would not recognize the ignored"):
        fa.quantize(model("h.0.fc", "h.1.fc", model_type="exaone"), "fp8", ignore="h.1")
    with pytest.raises(fa.DTypeError, match="cannot load such experts"):
        fa.quantize(model("h.0.fc", "h.0.experts.0.w1"), "int4", ignore="*.experts")


def test_warnings_name_fused_experts_and_layers_that_vllm_joins():
    with pytest.warns(UserWarning, match=r"fused experts.*gate_up_proj.* 11% of"):
        fa.quantize(model("h.0.fc") | {"h.0.experts.gate_up_proj": noise(2, 4, 8)}, "fp8")
    with pytest.warns(UserWarning, match="vLLM will not load"):
        fa.quantize(model("h.0.q_proj", "h.0.k_proj"), "fp8", ignore="*.k_proj")


def test_quantized_fused_experts_are_not_dequantized_unless_they_are_ignored():
    blocks, scales = np.zeros((2, 4, 1, 16), np.uint8), np.full((2, 4, 1), 127, np.uint8)
    experts = {"h.0.experts.down_proj_blocks": blocks, "h.0.experts.down_proj_scales": scales}
    weights = model("h.0.fc", quantization_config={"quant_method": "mxfp4"}) | experts
    with pytest.raises(fa.DTypeError, match="would grow"):
        fa.quantize(weights, "int4")
    assert "h.0.experts.down_proj" in fa.quantize(weights, "int4", ignore="*.experts")


def test_fused_experts_are_separated_if_their_family_can_load_them_so():
    gate_up, down = noise(2, 8, 128), noise(2, 128, 4)
    fused = {"h.0.experts.gate_up_proj": gate_up, "h.0.experts.down_proj": down}
    separate = {}
    for i in range(2):
        parts = {"gate": gate_up[i, :4], "up": gate_up[i, 4:], "down": down[i]}
        separate |= {f"h.0.experts.{i}.{key}_proj.weight": x for key, x in parts.items()}
    dense = model("h.0.fc", model_type="qwen3_5_moe_text")
    for ignore in None, "*.down_proj":
        actual, expected = (fa.quantize(dense | x, "fp8", ignore=ignore) for x in (fused, separate))
        assert fa.digest(actual) == fa.digest(expected)
    assert {*fused} < {*fa.quantize(dense | fused, "int4", ignore="*.experts")}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_that_already_has_the_scheme_is_not_rounded_again(scheme):
    once = fa.quantize(model("h.0.fc"), scheme)
    assert fa.digest(fa.quantize(once, scheme)) == fa.digest(once)
    assert fa.quantize(once, "int4", group_size=32)["h.0.fc.weight_scale"].shape == (4, 4)


def test_a_model_that_quantizes_its_activations_differently_gets_the_named_scheme():
    static = fa.quantize(model("h.0.fc"), "fp8")
    settings(static)["config_groups"]["group_0"]["input_activations"]["strategy"] = "tensor"
    [group] = settings(fa.quantize(static, "fp8"))["config_groups"].values()
    assert group["input_activations"]["strategy"] == "token"


def test_later_changes_to_a_borrowed_input_do_not_reach_the_result():
    values = noise(4, 128)
    result, expected = fa.quantize({UP: values}, "fp8"), fa.quantize({UP: values.copy()}, "fp8")
    values[:] = np.nan
    assert fa.digest(result) == fa.digest(expected)


def test_a_new_scheme_replaces_the_old_one_and_its_side_files(tmp_path):
    fa.save(fa.quantize(model("h.0.fc", model_type="x"), "int4"), tmp_path / "a")
    (tmp_path / "a" / "recipe.yaml").write_text("QuantizationModifier: W4A16")
    fa.save(
        fa.quantize(fa.load(tmp_path / "a"), "fp8"), tmp_path / "b", side_files_from=tmp_path / "a"
    )
    result = fa.load(tmp_path / "b")
    assert {*result} == {"h.0.fc.weight", "h.0.fc.weight_scale"}
    assert settings(result)["format"] == "float-quantized"
    assert not (tmp_path / "b" / "recipe.yaml").exists()


def test_the_settings_of_a_model_without_a_config_join_the_copied_config(tmp_path):
    fa.save(model("h.0.fc", model_type="x"), tmp_path / "a")
    fa.save(fa.quantize(model("h.0.fc"), "int4"), tmp_path / "b", side_files_from=tmp_path / "a")
    config = json.loads((tmp_path / "b" / "config.json").read_text())
    assert config["model_type"] == "x" and config["quantization_config"]["config_groups"]


def test_a_model_in_a_bucket_is_quantized_to_the_same_bits(bucket, tmp_path):
    weights = {UP: noise(700, 1600)}
    fa.save(weights, bucket)
    for scheme in "fp8-block", "int8":
        assert fa.digest(fa.quantize(fa.load(bucket), scheme)) == fa.digest(
            fa.quantize(weights, scheme)
        )


@pytest.mark.slow
def test_a_large_layer_is_quantized_in_little_memory(tmp_path):
    code = """
        import sys, numpy as np, float_array as fa
        layer = fa.blockwise(np.add, np.ones((8192, 1), "f4"), np.ones(8192, "f4"))
        fa.save(fa.quantize({"fc.weight": layer}, "fp8-block"), sys.argv[1])
        assert peak_mib() < 100, peak_mib()
    """
    run_python(code, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_and_codes_are_those_of_compressed_tensors(scheme):
    skip_without_torch()
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    values = noise(256, 384)
    result = fa.quantize({"fc.weight": values}, scheme)
    config = QuantizationConfig.model_validate(settings(result))
    group, weight = config.config_groups["group_0"], torch.from_numpy(values)
    rows, columns = result["fc.weight_scale"].shape
    blocks = weight.reshape(rows, 256 // rows, columns, -1)
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), group.weights)
    compressor = BaseCompressor.get_value_from_registry(config.format)
    expected = fa.WeightMap(compressor.compress({"weight": weight, "weight_scale": scale}, group))
    assert fa.digest(result) == fa.digest(expected.rename(lambda name: f"fc.{name}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "class_name", "schemes", "ignore"),
    [
        ("llama", "LlamaForCausalLM", SCHEMES, None),
        ("mixtral", "MixtralForCausalLM", ["fp8-block", "int8"], None),
        ("qwen2_moe", "Qwen2MoeForCausalLM", ["int4"], None),
        ("deepseek_v3", "DeepseekV3ForCausalLM", ["fp8"], "*.2.mlp.experts"),
        ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", ["int4"], None),
        ("gpt_oss", "GptOssForCausalLM", ["int4"], None),
        ("gpt_neox", "GPTNeoXForCausalLM", ["int8"], None),
        ("llava", "LlavaForConditionalGeneration", ["int4"], "language_model.*.1.mlp"),
    ],
)
def test_transformers_loads_the_right_values(model_type, class_name, schemes, ignore, tmp_path):
    skip_without_torch()
    from tests.models.tiny_models import check_loads, tiny_model

    plain = tiny_model(model_type, class_name)
    # Qwen 3.5 is published with fused experts.
    plain.save_pretrained(tmp_path / "plain", save_original_format="qwen3_5" not in model_type)
    for scheme in schemes:
        check_loads(type(plain), tmp_path, scheme, ignore=ignore)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_pending_weights_are_quantized_and_dequantized_without_blocking(scheme):
    ready = fa.WeightMap({UP: noise(130, 256), "model.norm.weight": noise(256)})
    quantized = fa.quantize(ready, scheme)
    for weights, call in [
        (ready, lambda x: fa.quantize(x, scheme)),
        (ready, lambda x: fa.dequantize(fa.quantize(x, scheme))),
        (quantized, fa.dequantize),
    ]:
        # `dequantize` is documented to block for the tensor that holds a layer's shape.
        promises = {k: fa.promise(x) for k, x in weights.items() if not k.endswith("_shape")}
        pending = fa.WeightMap(dict(weights) | {k: x for k, (x, _) in promises.items()})
        with ThreadPoolExecutor(1) as thread:
            try:
                given = with_config(pending, weights.description.config)
                result = thread.submit(call, given).result(PATIENCE)
                assert not result.done()
            finally:
                for name, (_, writer) in promises.items():
                    writer.buffer[...] = weights[name].data()
                    writer.finish()
        same_weights(result, call(weights))
