"""Our MLX decoder against MLX itself, on single layers and on models that mlx-lm quantized."""

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

import float_array as fa
from tests.makers.tiny_models import TOKENS, logits_after_convert, relative_error, tiny_llama

AFFINE = [("affine", bits, size) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)]
FLOATS = [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]


def through_file(tensors, config, path):
    mx.save_safetensors(str(path), tensors)
    return fa.dequantize(fa.load(path), "float32", config=config)["q.weight"].data()


@pytest.mark.parametrize(("mode", "bits", "size"), AFFINE + FLOATS)
@pytest.mark.parametrize("shape", [(70, 384), (3, 5, 128)])
def test_weights_are_those_of_mlx(mode, bits, size, shape, tmp_path):
    config = {"group_size": size, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.random.normal(shape, key=mx.random.key(0)).astype(mx.bfloat16), **config)
    tensors = dict(zip(("q.weight", "q.scales", "q.biases"), parts, strict=False))
    wide = [x.astype(mx.float32) if x.dtype == mx.bfloat16 else x for x in parts]
    expected = np.array(mx.dequantize(*wide, **config, dtype=mx.float32))
    np.testing.assert_array_equal(
        through_file(tensors, config, tmp_path / "q.safetensors"), expected
    )


def test_each_nvfp4_expert_may_have_a_global_scale(tmp_path):
    config = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    experts = mx.random.normal((3, 8, 64), key=mx.random.key(0))
    largest = mx.abs(experts).max((1, 2))
    parts = [mx.quantize(experts[i], **config, global_scale=largest[i]) for i in range(3)]
    expected = [
        mx.dequantize(*parts[i], **config, global_scale=largest[i], dtype=mx.float32)
        for i in range(3)
    ]
    codes, scales = (mx.stack(list(x)) for x in zip(*parts, strict=True))
    tensors = {"q.weight": codes, "q.scales": scales, "q.global_scale": largest}
    found = through_file(tensors, config, tmp_path / "q.safetensors")
    np.testing.assert_allclose(found, np.array(mx.stack(expected)), rtol=3e-7)


def quantize(source, out):
    def choose(path, _):
        if path.endswith("down_proj"):
            return {"bits": 8, "group_size": 32}  # has the shapes of 4 bits in groups of 64
        return {"bits": 3} if path.endswith("o_proj") else not path.endswith("k_proj")

    model, config = mlx_lm.utils.load_model(source)
    model, config = mlx_lm.utils.quantize_model(model, config, 64, 4, quant_predicate=choose)
    mlx_lm.utils.save_model(out, model)
    mlx_lm.utils.save_config(config, out / "config.json")
    return model


def test_a_mixed_model_gives_the_logits_of_mlx(tmp_path):
    tiny_llama(tmp_path / "plain", torch.float32)
    model = quantize(tmp_path / "plain", tmp_path / "mlx")
    assert "model.embed_tokens.scales" in fa.load(tmp_path / "mlx")
    expected = torch.from_numpy(np.array(model(mx.array(TOKENS.numpy()))))
    assert relative_error(logits_after_convert(tmp_path / "mlx", tmp_path / "out"), expected) < 1e-5


def test_stacked_experts_are_those_of_mlx(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.MixtralConfig(num_attention_heads=1, num_key_value_heads=1, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "plain")
    model = mlx_lm.utils.dequantize_model(quantize(tmp_path / "plain", tmp_path / "mlx"))
    expected = {name: np.array(x) for name, x in tree_flatten(model.parameters())}
    ours = fa.dequantize(fa.load(tmp_path / "mlx"), "float32")
    assert any(x.ndim == 3 for x in ours.values()) and set(ours) == set(expected)
    assert fa.compare(ours, expected, rtol=0, atol=1e-8).ok
