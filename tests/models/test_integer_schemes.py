"""What is special to GPTQ, AWQ, bitsandbytes and MLX. test_schemes.py has the shared tests."""

import json

import numpy as np
import pytest

import float_array as fa
from float_array.kernels.native import loader
from stress.kernels import using
from tests.models.schemes.awq import awq
from tests.models.schemes.bitsandbytes import four_bit, int8
from tests.models.schemes.gptq import gptq
from tests.models.schemes.mlx import affine
from tests.support import same_bits, same_weights


def named(module, sample):
    return {module + name[1:]: x for name, x in sample.tensors.items()}


def saved(folder, tensors, **files):
    fa.save(tensors, folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def opened(sample, changes=(), dtype="float32"):
    return fa.dequantize(sample.tensors | dict(changes), dtype, config=sample.config)["q.weight"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gptq(4, 96, rows=520, columns=1064),
        lambda: gptq(4, 128, order="shuffled", rows=520, columns=1064),
        lambda: awq(rows=1032, columns=1056),
        lambda: affine(5, 32, (2, 9, 2080)),
        lambda: four_bit(nested=True, shape=(300, 1000)),
    ],
)
def test_a_layer_of_several_blocks_is_right_in_a_file_and_in_any_region(make, tmp_path):
    sample, rng = make(), np.random.default_rng(0)
    model = fa.load(saved(tmp_path / "in", sample.tensors))
    for level in (loader.NUMPY_FALLBACK, *loader.levels()):
        with using(level):
            weights = fa.dequantize(model, "float32", config=sample.config)
            for _ in range(5):
                region = tuple(slice(rng.integers(n), None) for n in sample.expected.shape)
                same_bits(weights["q.weight"][region], sample.expected[region])
    fa.save(weights, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["q.weight"], sample.expected)


def test_float64_weights_are_exact():
    sample = gptq(8)
    same_bits(opened(sample, dtype="float64"), sample.expected.astype("f8"))


def test_a_weight_that_overflows_is_an_error_that_names_it():
    sample = gptq()
    scales = np.full_like(sample.tensors["q.scales"], 60000)
    with pytest.raises(OverflowError, match=r'"q\.weight"'):
        opened(sample, {"q.scales": scales}, "float16").data()


def test_gptq_layers_may_each_have_their_own_settings():
    a, b = gptq(4, 32), gptq(8, 64, order=None)
    dynamic = {"+:b": {"bits": 8, "group_size": 64}, "-:c": {}}
    tensors = named("a", a) | named("b", b) | {"c.weight": a.expected}
    found = fa.dequantize(tensors, "float32", config=a.config | {"dynamic": dynamic})
    same_weights(found, {"a.weight": a.expected, "b.weight": b.expected, "c.weight": a.expected})
    with pytest.raises(fa.ShapeError, match="Several"):  # three groups of either size
        dynamic["+:d"] = {"bits": 8, "group_size": 72}
        fa.dequantize(tensors, config=a.config | {"dynamic": dynamic})


@pytest.mark.parametrize("group", [-1, 5])
def test_a_g_idx_that_names_no_group_is_an_error(group):
    groups = (sample := gptq()).tensors["q.g_idx"].copy()
    groups[7] = group
    with pytest.raises(fa.FormatError, match=r'g_idx of "q\.weight"'):
        opened(sample, {"q.g_idx": groups}).data()


def test_a_g_idx_of_zeros_means_that_the_groups_are_in_order():
    sample = gptq()
    same_bits(opened(sample, {"q.g_idx": np.zeros(160, np.int32)}), sample.expected)


@pytest.mark.parametrize("make", [gptq, awq, four_bit, int8])
def test_a_conv1d_gets_its_own_orientation_back(make, tmp_path):
    sample = make()
    for model_type, expected in ("gpt2", sample.expected.T), ("gpt_bigcode", sample.expected):
        config = {"model_type": model_type, "quantization_config": sample.config}
        folder = saved(tmp_path / model_type, named("h.0.mlp.c_fc", sample), config=config)
        same_bits(fa.dequantize(fa.load(folder), "float32")["h.0.mlp.c_fc.weight"], expected)


def test_a_gptq_embedding_has_a_row_for_each_token():
    sample = gptq()
    found = fa.dequantize(named("embed_tokens", sample), "float32", config=sample.config)
    same_bits(found["embed_tokens.weight"], sample.expected.T)


def test_awq_with_a_scaled_activation_is_refused():
    with pytest.raises(fa.DTypeError, match=r'"mlp\.act\.scales" scales the output'):
        opened(awq(), {"mlp.act.scales": np.ones(160, np.float16)})


def test_an_mlx_layer_has_the_settings_of_its_own_entry(tmp_path):
    a, b = affine(4, 64, (4, 128)), affine(8, 32, (4, 64))  # stored in the same shapes
    config = {"quantization": a.config | {"a": True, "b": b.config, "c": False}}
    found = fa.load(saved(tmp_path / "in", named("a", a) | named("b", b), config=config))
    same_weights(fa.dequantize(found, "float32"), {"a.weight": a.expected, "b.weight": b.expected})
    swapped = found.rename(lambda name: {"a": "b", "b": "a"}[name[0]] + name[1:])
    same_weights(
        fa.dequantize(swapped, "float32"), {"b.weight": a.expected, "a.weight": b.expected}
    )


def test_gptq_may_skip_modules_by_giving_them_16_bits():
    sample = gptq()
    config = sample.config | {"dynamic": {"+:.*gate": {"bits": 16}}}
    same_bits(opened(sample._replace(config=config)), sample.expected)


@pytest.mark.parametrize(
    ("state", "error"),
    [
        (b"{", "not the JSON"),
        (b"[" * 4000, "not the JSON"),
        (b'{"shape": [12, -128], "blocksize": 64}', "not the JSON"),
        (b'{"shape": [12, 128], "blocksize": 64, "nested_offset": NaN}', "not the JSON"),
        (b'{"shape": [24, 128], "blocksize": 64}', "one rank's part"),
    ],
    ids=range(5),
)
def test_a_bad_bitsandbytes_state_is_an_error(state, error):
    changes = {"q.weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8)}
    with pytest.raises(fa.FloatArrayError, match=error):
        opened(four_bit(), changes)


def test_int8_in_a_tiled_layout_is_refused():
    with pytest.raises(fa.DTypeError, match="tiled layout"):
        opened(int8(), {"q.weight_format": np.uint8(2)})


@pytest.mark.slow
@pytest.mark.parametrize("make", [gptq, awq])
def test_a_remote_transposed_layer_is_downloaded_once(make, server, bucket, tmp_path):
    sample = make(rows=3072, columns=512)
    fa.save(sample.tensors, f"{bucket}/m.safetensors")
    server.requests()
    weights = fa.dequantize(fa.load(f"{bucket}/m.safetensors"), "float32", config=sample.config)
    fa.save(weights, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["q.weight"], sample.expected)
    size = sum(x.nbytes for x in sample.tensors.values())
    assert sum(x["bytes"] for x in server.requests()) < 1.2 * size


@pytest.mark.slow
@pytest.mark.parametrize("make", [gptq, awq])
def test_reading_a_remote_layer_in_row_order_downloads_it_once(make, server, bucket, monkeypatch):
    monkeypatch.setattr("float_array.models.quant.integers._TRANSPOSED_BLOCK_SIZE", 1 << 18)
    sample = make(rows=3072, columns=512)
    fa.save(sample.tensors, f"{bucket}/m.safetensors")
    weights = fa.dequantize(fa.load(f"{bucket}/m.safetensors"), "float32", config=sample.config)
    server.requests()
    assert fa.digest(weights) == fa.digest({"q.weight": sample.expected})
    same_bits(weights["q.weight"][5:99, 7:], sample.expected[5:99, 7:])
    size = sum(x.nbytes for x in sample.tensors.values())
    assert sum(x["bytes"] for x in server.requests()) < 1.2 * size
