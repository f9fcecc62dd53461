"""`apply_lora` merges adapters that were trained on fused or separate experts."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import float_array as fa
from float_array.models.lora import math
from tests.models.adapters import by_hand, logits, update
from tests.models.families import (
    KINDS,
    OBLONG,
    SQUARE_DOWN,
    SQUARE_GATE_UP,
    saved_adapter,
    saved_model,
)
from tests.models.test_align import DOWN, GATE_UP, QWEN, QWEN_VL, experts, transposed

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
IN_ALL_LINEAR = {
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe",
    "olmoe",
}
WITHOUT_TORCH = """
import sys
from float_array.cli.main import main
for folder in sys.argv[1:]:
    assert main(["convert", f"{folder}/base", f"{folder}/out", "--lora", f"{folder}/adapter"]) == 0
assert not {"torch", "transformers", "peft"} & {*sys.modules}
"""


def assert_same_logits(cls, folder, expected):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    np.testing.assert_allclose(logits(model), expected, atol=2e-4, err_msg=str(folder))


@pytest.mark.slow
def test_an_all_linear_adapter_of_each_family_is_merged_without_torch(tmp_path):
    trained = {}
    for kind in KINDS:
        model = saved_model(tmp_path / kind / "base", kind, SQUARE_DOWN)
        before = logits(model)
        # PEFT's "all-linear" includes the experts of only some families.
        has_experts = any(name.endswith(BOTH[0]) for name in model.state_dict())
        named = has_experts and kind not in IN_ALL_LINEAR
        options = {"target_modules": "all-linear", "target_parameters": BOTH if named else None}
        if kind in ("llama4_text", "phimoe"):  # PEFT cannot run their routers as linear layers
            options["target_modules"] = ["q_proj"]
        after = logits(saved_adapter(tmp_path / kind / "adapter", model, **options))
        assert has_experts == any(
            "experts.base_layer" in x for x in fa.load(tmp_path / kind / "adapter")
        )
        assert np.abs(after - before).max() > 0.01
        trained[tmp_path / kind] = type(model), after
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *trained], check=True)
    for folder, (cls, expected) in trained.items():
        assert_same_logits(cls, folder / "out", expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["mixtral", "qwen3_vl_moe", "gpt_oss", "llama4_text", "granitemoe"]
)
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (SQUARE_GATE_UP, {"target_parameters": BOTH[:1], "use_rslora": True}),
        (SQUARE_DOWN, {"target_parameters": BOTH[1:], "alpha_pattern": {"down_proj": 7}}),
        (OBLONG, {"target_parameters": BOTH, "rank_pattern": {"experts.gate_up_proj": 3}}),
    ],
)
def test_target_parameters_are_merged_into_a_folder_or_a_state_dict(kind, width, options, tmp_path):
    model = saved_model(tmp_path / "base", kind, width)
    state = fa.WeightMap(model.state_dict()).snapshot()
    state.config = model.config.to_dict()
    expected = logits(saved_adapter(tmp_path / "adapter", model, target_modules=[], **options))
    merged = fa.apply_lora(fa.load(tmp_path / "base"), tmp_path / "adapter")
    fa.save(merged, tmp_path / "out")
    assert_same_logits(type(model), tmp_path / "out", expected)
    assert fa.compare(fa.align(fa.apply_lora(state, tmp_path / "adapter"), merged), merged)


def stacked_adapter(fused, version="0.22.0", transposes=False, rank=2):
    """Return an adapter for the tensors `fused`, its config, and the merged tensors."""
    rng, adapter, merged = np.random.default_rng(1), {}, {}
    for depth, (name, weight) in enumerate(reversed(fused.items())):
        count, rows, columns = (weight.swapaxes(1, 2) if transposes else weight).shape
        a = rng.standard_normal((count, rank, columns), np.float32)
        b = rng.standard_normal((rows, rank, count), np.float32)
        key = f"base_model.model.mlp.experts{'.base_layer' * depth}.lora_"
        adapter |= {f"{key}A.weight": a.reshape(-1, columns), f"{key}B.weight": b.reshape(rows, -1)}
        merged[name] = weight + 2 * np.einsum(f"ore,eri->e{'io' if transposes else 'oi'}", b, a)
    config = {"r": rank, "lora_alpha": 2 * rank, "target_parameters": [*fused]}
    return adapter, config | {"peft_type": "LORA", "peft_version": version}, merged


def configured(arrays, config):
    weights = fa.WeightMap(arrays)
    weights.config = config
    return weights


def assert_close(actual, expected):
    assert fa.compare(fa.align(actual, expected), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "version", "transposes"),
    [
        *[("qwen3_moe", version, True) for version in (None, "0.18.1", "0.19.0")],
        *[("qwen3_moe", version, False) for version in ("0.19.1", "0.21.1.dev0@abc")],
        *[("gpt_oss", version, version != "0.19.0") for version in (None, "0.19.0", "0.19.1")],
    ],
)
def test_the_version_of_peft_decides_for_square_experts_alone(model_type, version, transposes):
    down = {DOWN: experts(width=4)[1][DOWN]}
    adapter, config, expected = stacked_adapter(down, version, transposes)
    base = configured(down, {"model_type": model_type})
    assert_close(fa.apply_lora(base, adapter, config=config), expected)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_shapes_decide_the_orientation_whatever_the_version_and_the_layout(width, transposes):
    separate, fused = experts(width=width)
    adapter, config, expected = stacked_adapter(fused, "0.18.2.dev0", transposes)
    layouts = [separate, fused, *[transposed(fused)] * (width == 3)]  # 2 and 4 give a square
    bases = [configured(x, QWEN_VL) for x in layouts]
    for base in [*bases, fa.WeightMap(fused)]:
        merged = fa.apply_lora(base, adapter, config=config)
        assert list(merged) == list(base) and merged.description.adapted == {*base}
        assert_close(pickle.loads(pickle.dumps(merged)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "targets"),
    [(OBLONG, BOTH), (SQUARE_GATE_UP, BOTH), (SQUARE_DOWN, BOTH), (SQUARE_DOWN, BOTH[1:])],
)
def test_experts_that_are_stored_transposed_give_the_trained_logits(width, targets, tmp_path):
    cls = type(saved_model(tmp_path / "saved", "qwen3_vl_moe", width))
    base = fa.load(tmp_path / "saved")
    base.update({name: x.swapaxes(1, 2) for name, x in base.select("*.experts.*").items()})
    fa.save(base, tmp_path / "base")
    model, options = cls.from_pretrained(tmp_path / "base"), {"target_parameters": targets}
    expected = logits(saved_adapter(tmp_path / "adapter", model, target_modules=[], **options))
    fa.save(fa.apply_lora(base, tmp_path / "adapter"), tmp_path / "out")
    assert_same_logits(cls, tmp_path / "out", expected)


def test_a_handwritten_config_with_no_version_is_not_taken_for_an_old_release():
    down = {DOWN: experts(width=4)[1][DOWN]}
    config = {"r": 2, "lora_alpha": 4, "target_parameters": [DOWN]}
    with pytest.raises(fa.ShapeError, match=r"square.*peft_version"):
        fa.apply_lora(configured(down, QWEN), stacked_adapter(down)[0], config=config)


def test_experts_are_the_same_in_any_region_when_they_are_read_in_many_groups(monkeypatch):
    monkeypatch.setattr(math, "_GROUP_BYTES", 1000)
    fused = experts(count=23, hidden=40, width=20)[1]
    adapter, config, expected = stacked_adapter(fused)
    merged = fa.apply_lora(fused, adapter, config=config)
    part = merged[DOWN][3:20:4, 5:37, 7:].data()
    assert_close(merged, expected)
    np.testing.assert_array_equal(part, merged[DOWN].data()[3:20:4, 5:37, 7:])


def test_an_adapter_for_separate_experts_is_merged_into_fused_experts():
    separate, fused = experts()
    module = "mlp.experts.1.up_proj"
    adapter, config = by_hand({f"{module}.weight": separate[f"{module}.weight"]})
    expected = separate | {
        f"{module}.weight": separate[f"{module}.weight"] + update(adapter, module)
    }
    for base in configured(fused, QWEN), configured(transposed(fused), QWEN_VL):
        merged = fa.apply_lora(base, adapter, config=config)
        assert merged.description.adapted == {GATE_UP} and list(merged) == list(base)
        assert_close(merged, expected)


def test_quantized_experts_are_dequantized_before_the_merge():
    base = configured({}, QWEN | {"dtype": "float32"})
    base.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    separate, fused = experts(width=4)
    for name, x in separate.items():
        base[name] = fa.asarray(x).astype("float8_e4m3fn")
        base[f"{name}_scale_inv"] = np.float32([[1, 2], [3, 4]])
    plain = fa.align(fa.dequantize(base, "float32"), fused).data()
    adapter, config, expected = stacked_adapter(plain)
    assert_close(fa.apply_lora(base, adapter, config=config), expected)


def test_an_adapter_is_merged_into_the_mxfp4_experts_of_gpt_oss():
    rng, base = np.random.default_rng(0), configured({}, {"model_type": "gpt_oss"})
    base.config |= {"dtype": "float32", "quantization_config": {"quant_method": "mxfp4"}}
    for name, outputs in (GATE_UP, 128), (DOWN, 64):
        base[f"{name}_blocks"] = rng.integers(256, size=(3, outputs, 2, 16), dtype=np.uint8)
        base[f"{name}_scales"] = rng.integers(123, 127, (3, outputs, 2), np.uint8)
    plain = fa.dequantize(base, "float32").data()
    assert plain[GATE_UP].shape == (3, 64, 128)
    for trained in plain, {DOWN: plain[DOWN]}:
        adapter, config, expected = stacked_adapter(trained, transposes=True)
        assert_close(fa.apply_lora(base, adapter, config=config), plain | expected)


def test_a_classifier_head_is_added_to_a_bare_model_with_separate_experts():
    separate, fused = experts()
    adapter, config, expected = stacked_adapter(fused)
    adapter = {name.replace(".mlp.", ".model.mlp."): x for name, x in adapter.items()}
    adapter["base_model.model.score.weight"] = score = np.ones((2, 4), np.float32)
    config |= {"modules_to_save": ["score"], "task_type": "SEQ_CLS"}
    merged = fa.apply_lora(configured(separate, QWEN), adapter, config=config)
    assert list(merged) == [*(f"model.{name}" for name in separate), "score.weight"]
    assert_close(merged, {f"model.{n}": x for n, x in expected.items()} | {"score.weight": score})


def test_what_neither_shapes_nor_the_family_settle_is_refused():
    separate, fused = experts(width=4)
    down = {DOWN: fused[DOWN]}
    twins = dict.fromkeys(["mlp.experts.w1", "mlp.experts.w3"], fused[GATE_UP])
    for base, trained, changes, cause in [
        (down, down, {}, "square.*model_type"),
        (configured(down, QWEN), down, {"peft_version": "0.19.1.dev0"}, "square.*peft_version"),
        (separate, fused, {}, "factors of shapes.*model_type"),
        (twins, twins, {}, "fit each of"),
        (experts(width=5)[1], fused, {}, "factors of shapes"),
        (fused, fused, {"r": 3}, "rank 2"),
        (fused, fused, {"target_parameters": "down_proj"}, "not a list"),
    ]:
        adapter, config, _ = stacked_adapter(trained)
        with pytest.raises(fa.FloatArrayError, match=cause):
            fa.apply_lora(base, adapter, config=config | changes)
