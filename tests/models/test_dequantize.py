import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.models.quant import schemes
from float_array.models.quant.layer import Layer
from float_array.workers.lazy_pickle import LazyPickle
from tests.models.adapters import logits, reloaded, train
from tests.models.libraries import skip_without_torch
from tests.models.test_quantization import LAYERS
from tests.support import random_view, same_bits, same_weights

FP8 = ml_dtypes.float8_e4m3fn
CODES = np.random.default_rng(0).standard_normal((6, 10)).astype(FP8)
GROUPS = {"strategy": "group", "group_size": 8}
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}


def compressed(form, **layer):
    group = {"targets": ["Linear"], "weights": layer}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": group}}


def by_compressed_tensors(form, shape, grid, layer):
    """A layer's tensors as that library stores them, and the weight that it gets back."""
    skip_without_torch()
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=layer)
    torch.manual_seed(0)
    reach = 2 ** (layer["num_bits"] - 1)
    state = {"weight": torch.randn(shape), "weight_scale": (1 + torch.rand(grid)) / reach}
    if not layer.get("symmetric", True):
        state["weight_zero_point"] = torch.randint(-reach, reach, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    expected = compressor.decompress(stored, scheme)["weight"].numpy()
    return {f"q.{name}": x.contiguous() for name, x in stored.items()}, expected


INTEGERS = [
    (form, shape, grid, {"num_bits": bits, "symmetric": symmetric, **layer})
    for form in ("pack-quantized", "int-quantized")
    for bits in (4, 8)
    for symmetric in (True, False)
    for shape, grid, layer in [
        ((11, 13), (1,), {"strategy": "tensor"}),
        ((11, 13), (11, 1), {"strategy": "channel"}),
        ((11, 24), (11, 3), GROUPS),
    ]
]
FLOATS = [
    ("float-quantized", shape, grid, {"num_bits": 8, "type": "float", **layer})
    for shape, grid, layer in [
        ((11, 13), (1,), {"strategy": "tensor"}),
        ((11, 11), (11, 1), {"strategy": "channel"}),
        ((256, 384), (2, 3), BLOCKS),
        ((192, 300), (2, 3), BLOCKS),
        ((100, 129), (1, 2), BLOCKS),
        ((10, 9), (3, 5), {"strategy": "block", "block_structure": [4, 2]}),
    ]
]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "shape", "grid", "layer"), INTEGERS + FLOATS, ids=str)
def test_the_values_are_those_of_compressed_tensors(form, shape, grid, layer, tmp_path):
    stored, expected = by_compressed_tensors(form, shape, grid, layer)
    fa.save(stored, tmp_path)
    weights = fa.dequantize(fa.load(tmp_path), "float32", config=compressed(form, **layer))
    same_weights(weights, {"q.weight": expected})
    same_weights(pickle.loads(pickle.dumps(LazyPickle(weights))).open(), weights)
    rng = np.random.default_rng(0)
    for view in [random_view(rng, shape) for _ in range(10)]:
        same_bits(view(weights["q.weight"]), view(expected))


@pytest.mark.slow
def test_a_model_of_several_schemes_becomes_a_plain_folder_with_the_same_logits(tmp_path):
    skip_without_torch()
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    train(tmp_path, "llama", target_modules=["q_proj"])
    model = reloaded("llama", tmp_path / "base")
    groups = {
        "a": {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": False, **GROUPS}},
        "b": {"targets": ["re:.*mlp.*"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "c": {"targets": ["lm_head"], "weights": {"num_bits": 8, "type": "float"}},
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.03, 0.06)
        elif name.endswith("_zero_point") and "attn" in name:
            parameter.data.random_(-2, 3)
    expected = logits(model)  # it rounds each weight as it runs
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "small")
    compressor.update_config(tmp_path / "small")
    small = fa.load(tmp_path / "small")
    assert len(small.select("*_packed")) >= 7
    fa.save(fa.dequantize(small, "float32"), tmp_path / "out", side_files_from=tmp_path / "small")
    np.testing.assert_allclose(logits(reloaded("llama", tmp_path / "out")), expected, atol=1e-5)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale"])
@pytest.mark.parametrize("experts", [(), (2,)])
@pytest.mark.parametrize("kind", ["float32", "uint8", "float8_e8m0fnu"])
def test_float8_blocks_have_the_configured_size_and_are_smaller_at_the_edges(name, experts, kind):
    powers = np.random.default_rng(0).integers(-9, 9, (*experts, 2, 3))
    scales = (powers + 127 if kind == "uint8" else 2.0**powers).astype(kind)
    codes = np.broadcast_to(CODES, (*experts, 6, 10))
    config = {"quant_method": "fp8", "weight_block_size": [4, 4], "scale_fmt": "ue8m0"}
    expected = codes.astype("f8") * np.kron(2.0**powers, np.ones((4, 4)))[..., :6, :10]
    found = fa.dequantize({"q.weight": codes, f"q.{name}": scales}, config=config)
    same_weights(found, {"q.weight": expected.astype(ml_dtypes.bfloat16)})


def test_with_no_config_only_layouts_that_the_shapes_determine_are_dequantized():
    for shape in (), (1,), (6,), (6, 1):
        found = fa.dequantize({"weight": CODES, "weight_scale": np.full(shape, 3, "f4")}, "float32")
        same_weights(found, {"weight": 3 * CODES.astype("f4")})
    with pytest.raises(fa.ShapeError, match=r"size of a block.*config="):
        fa.dequantize({"weight": CODES, "weight_scale": np.ones((2, 2), "f4")})


def test_columns_take_the_groups_that_are_stored_for_them():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-8, 8, (3, 16), np.int8), rng.random((3, 2), np.float32)
    usual, config = np.arange(16) // 8, compressed("int-quantized", **GROUPS)

    def opened(groups):
        layer = {"q.weight": codes, "q.weight_scale": scales, "q.weight_g_idx": groups}
        return fa.dequantize(layer, "float32", config=config)

    groups = rng.permutation(usual)
    same_weights(opened(groups), {"q.weight": codes * scales[:, groups]})
    same_weights(opened(np.full(16, -1)), {"q.weight": codes * scales[:, usual]})
    with pytest.raises(fa.FormatError, match="group that has no scale"):
        opened(usual + 1).data()


def test_scales_are_dropped_and_other_tensors_stay_unread_and_tied(tmp_path):
    unread = fa.from_chunks(lambda region: pytest.fail("it was read"), (6, 10), FP8)
    one = fa.FloatBuffer(np.ones((), "f4"))
    kept = {"norm.scale": one, "logit_scale": one, "router.table": np.ones((2, 2), "int64")}
    gone = ["a.weight_scale", "b.weight_scale", "a.input_scale", "self_attn.k_scale"]
    weights = {"a.weight": unread, "b.weight": unread, **kept, **dict.fromkeys(gone, one)}
    found = fa.dequantize(weights, config={"quant_method": "fp8"})
    assert list(found) == ["a.weight", "b.weight", *kept] and found["a.weight"] is found["b.weight"]
    same_weights(found.select(*kept), kept)
    same_weights(fa.dequantize(kept), kept)


@pytest.mark.filterwarnings("error")
def test_the_config_is_corrected_in_the_map_and_in_any_folder_that_it_is_saved_with(tmp_path):
    fa.save({"q.weight": CODES, "q.weight_scale": np.float32(2)}, tmp_path / "a")
    part = {"quantization_config": {"quant_method": "fp8"}, "depth": 1}
    (tmp_path / "a" / "config.json").write_text(json.dumps(part | {"text_config": part}))
    weights = fa.cast(fa.dequantize(fa.load(tmp_path / "a")), "float32")
    for target in ("b", "c/model.safetensors"):
        fa.save(weights, tmp_path / target, side_files_from=tmp_path / "a")
    fa.save(weights, tmp_path / "a")
    for name in "abc":
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert config == {"depth": 1, "text_config": {"depth": 1}}


@pytest.mark.parametrize("layer", [LAYERS[2], *LAYERS[4:]], ids="+".join)
def test_other_schemes_are_refused_by_their_names(layer):
    # bitsandbytes needs no config, so its decoder finds these made-up tensors malformed.
    with pytest.raises(fa.FloatArrayError, match=r'quantized \("\w.*"q\.|"q\.(SCB|.*bitsandbytes)'):
        fa.dequantize({f"q.{name}": x for name, x in layer.items()})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, '"hqq"'),
        ({"quant_method": "mxfp8"}, "No layout"),
        ({"quant_method": "fp8", "weight_block_size": [2, 2]}, "No layout"),
        ({"quant_method": "fp8", "weight_block_size": [0, 2]}, "where sizes belong"),
        (compressed("lut-b", num_bits=4), '"lut-b"'),
        (compressed("pack-quantized", num_bits=3), '"3" bits'),
        (compressed("float-quantized", strategy="tensor_group"), '"tensor_group"'),
        (compressed("float-quantized") | {"transform_config": {"a": 1}}, "transform_config"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
        (compressed("float-quantized", block_structure=[3, 5], symmetric=False), "no zero points"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(config, cause):
    with pytest.raises(fa.FloatArrayError, match=cause):
        fa.dequantize({"q.weight": CODES, "q.weight_scale": np.ones((2, 2), "f4")}, config=config)


def test_codes_that_have_lost_their_scales_or_would_lose_their_values_are_refused():
    with pytest.raises(fa.DTypeError, match=r'"q\.weight" has no scales'):
        fa.dequantize({"q.weight": CODES}, config={"quant_method": "fp8"})
    layer = {"q.weight": CODES, "q.weight_scale": np.float32(1e6)}
    with pytest.raises(fa.DTypeError, match="wider"):
        fa.dequantize(layer, FP8)
    with pytest.raises(OverflowError, match=r"q\.weight"):
        fa.dequantize(layer, "float16").data()


def test_fbgemm_has_a_scale_for_each_row_and_a_bound_that_is_dropped():
    scales = np.arange(1, 7, dtype=np.float32)[:, None]
    stored = {"q.weight": CODES, "q.weight_scale": scales, "q.input_scale_ub": np.float32([1200])}
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    plain = fa.dequantize(stored, "float32", config=config)
    same_weights(plain, {"q.weight": CODES.astype(np.float32) * scales})


def test_a_new_scheme_is_one_entry_in_the_table_of_decoders(monkeypatch):
    def tenths(weights, code_names, settings):
        for codes in code_names:

            def decode(dtype, codes=codes):
                return fa.FloatBuffer(weights[codes].data() / 10, dtype=dtype)

            yield Layer(
                codes.replace("tenths", "weight"), [codes, "q.extra"], "tenths", (1, 2), decode
            )

    stored = {"q.tenths": np.int8([[5, 10]]), "q.extra": np.ones(1), "q.bias": np.ones(1)}
    with pytest.raises(fa.DTypeError, match=r'"tenths".*supported methods are .*"fp8"'):
        fa.dequantize(stored, config={"quant_method": "tenths"})
    monkeypatch.setattr(schemes, "DECODERS", [schemes.Decoder("tenths", ("tenths",), tenths)])
    plain = fa.dequantize(stored, "float32", config={"quant_method": "tenths"})
    same_weights(plain, {"q.weight": np.float32([[0.5, 1]]), "q.bias": np.ones(1)})
