import json
import re
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.hf.config import with_config
from float_array.models.quant.quantize import SCHEMES
from tests.support import same_bits

FIRST, SECOND = "model.layers.0.fc.weight", "model.layers.1.fc.weight"
ROWS, COLUMNS = 300, 256


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def plain(run):
    weights = {FIRST: noise(ROWS, COLUMNS), SECOND: noise(ROWS, COLUMNS, seed=1)}
    weights = fa.WeightMap({**weights, "model.norm.weight": noise(8)})
    fa.save(with_config(weights, {"model_type": "x", "dtype": "float32"}), "plain")
    return fa.load("plain")


def save_adapter(size):
    """Save an adapter of the first layer, and return its update, whose values are about `size`."""
    a, b = noise(4, COLUMNS, seed=2), noise(ROWS, 4, seed=3) * size / 2
    start = f"base_model.model.{FIRST.removesuffix('weight')}lora_"
    fa.save({f"{start}A.weight": a, f"{start}B.weight": b}, "lora/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    return b @ a


def save_base(plain, scheme):
    """Save `plain` as "base", in one of our schemes or in a layout that other tools write."""
    if scheme in SCHEMES:
        return fa.save(fa.quantize(plain, scheme), "base")
    base, settings = fa.quantize(plain, "fp8-block"), {"quant_method": "fp8"}
    for name in FIRST, SECOND:
        scales = base.pop(f"{name}_scale").data()
        if scheme == "fp8 by tensor":
            scales = scales.max()
        elif scheme == "fp8 ue8m0":
            scales, settings["scale_fmt"] = np.exp2(np.ceil(np.log2(scales))), "ue8m0"
        base[f"{name}_scale_inv"] = np.array(scales)
    settings["weight_block_size"] = None if scheme == "fp8 by tensor" else [128, 128]
    base[FIRST.replace("weight", "input_scale")] = np.float32([2])
    base["model.layers.0.self_attn.k_scale"] = np.float32([3])
    fa.save(with_config(base, {"model_type": "x", "quantization_config": settings}), "base")


def values(folder, name=FIRST):
    return fa.dequantize(fa.load(folder), "float32")[name].data()


LAYOUTS = [*SCHEMES, "fp8 by block", "fp8 by tensor", "fp8 ue8m0"]


def test_convert_and_merge_write_what_quantize_returns(run, plain):
    expected = fa.quantize(plain, "int4", group_size=64, ignore="*.1.fc")
    options = "--quantize int4 --group-size 64 --ignore *.1.fc"
    assert run(f"convert plain c {options}").status == 0
    assert run(f"merge plain plain -o m {options}").status == 0
    for result in fa.load("c"), fa.load("m"):
        assert fa.digest(result) == fa.digest(expected)
        assert result.description.config == expected.description.config


def test_dtype_applies_to_the_scales_and_the_other_tensors(run, plain):
    assert run("convert plain out --quantize fp8 --dtype bfloat16").status == 0
    result = fa.load("out")
    assert {x.dtype.name for x in result.values()} == {"bfloat16", "float8_e4m3fn"}
    assert result.description.config["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("out --quantize int3", "invalid choice"),
        ("out --quantize fp8 --group-size 64", "only to --quantize int4"),
        ("out --quantize int4 --group-size 0", "positive"),
        ("out --quantize int4 --group-size 96", "group size of 128"),
        ("out --ignore x", "needs --quantize"),
        ("out --quantize same", "not quantized"),
        ("out --quantize same --dtype float16", "Leave out --dtype"),
        ("out.safetensors --quantize int4", "needs a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_output(run, plain, options, reason):
    assert run(f"convert plain {options}").is_error(reason)
    assert not [*Path().glob("out*")]


@pytest.mark.parametrize("scheme", LAYOUTS)
def test_same_folds_an_adapter_and_keeps_the_bytes_of_all_other_tensors(run, plain, scheme):
    save_base(plain, scheme)
    update = save_adapter(0.3)
    outcome = run("convert base out --lora lora --quantize same")
    base, result = fa.load("base"), fa.load("out")
    assert {n: (x.shape, x.dtype) for n, x in result.items()} == {
        n: (x.shape, x.dtype) for n, x in base.items()
    }
    assert result.description.config == base.description.config
    for name in (name for name in base if FIRST not in name):
        same_bits(result[name], base[name])
    stored = values("out") - values("base")
    fraction, error = map(float, re.search(r"(\d+)% of .* is ([\d.]+) times", outcome.out).groups())
    assert fraction == pytest.approx(100 * (stored * update).sum() / (update**2).sum(), abs=0.51)
    assert error == pytest.approx(
        np.linalg.norm(stored - update) / np.linalg.norm(update), abs=0.01
    )
    assert fraction > 80 and error < (0.5 if scheme == "int4" else 0.2)
    if scheme == "fp8 ue8m0":
        assert (np.frexp(result[f"{FIRST}_scale_inv"].data())[0] == 0.5).all()


@pytest.mark.parametrize("scheme", LAYOUTS)
def test_an_update_of_zero_gives_back_the_bytes_of_the_base(run, plain, scheme):
    save_base(plain, scheme)
    save_adapter(0)
    assert run("convert base out --lora lora --quantize same").status == 0
    assert run("merge base base -o merged --quantize same").status == 0
    assert run("convert base copy --quantize same").status == 0
    for folder in "out", "merged", "copy":  # the sign of a zero may differ
        assert fa.compare(fa.load(folder), fa.load("base")).ok


@pytest.mark.parametrize(
    ("scheme", "option"), [*((scheme, "same") for scheme in LAYOUTS), ("fp8", "fp8")]
)
def test_an_update_that_rounding_would_erase_is_refused(run, plain, scheme, option):
    save_base(plain, scheme)
    save_adapter(0.001)
    assert run(f"convert base out --lora lora --quantize {option}").is_error("would survive")
    assert not Path("out").exists()


def test_naming_the_scheme_of_the_base_does_not_round_its_other_layers_again(run, plain):
    save_base(plain, "int4")
    save_adapter(0.3)
    for scheme in "same", "int4":
        assert run(f"convert base {scheme} --lora lora --quantize {scheme}").status == 0
    assert fa.digest(fa.load("int4")) == fa.digest(fa.load("same"))


def test_a_layer_whose_change_is_erased_is_named_though_most_of_the_total_survives(run, plain):
    save_base(plain, "int4")
    tuned = {FIRST: values("base") + noise(ROWS, COLUMNS), SECOND: values("base", SECOND) + 0.001}
    fa.save(plain | tuned, "tuned")
    outcome = run("merge base tuned -o out --quantize same")
    assert outcome.status == 0 and SECOND in outcome.err and FIRST not in outcome.err


def test_an_ignored_layer_stays_ignored_when_earlier_layers_are_dropped(run):
    weights = fa.WeightMap({f"model.layers.{i}.fc.weight": noise(4, 128) for i in range(3)})
    weights = with_config(weights, {"model_type": "x", "num_hidden_layers": 3})
    fa.save(fa.quantize(weights, "int4", ignore="model.layers.1"), "base")
    assert run("convert base out --exclude model.layers.0.*").status == 0
    ignore = fa.load("out").description.config["quantization_config"]["ignore"]
    is_ignored = re.compile("|".join(x[3:] for x in ignore if x.startswith("re:"))).match
    assert is_ignored("model.layers.0.fc") and not is_ignored("model.layers.1.fc")


def test_merge_keeps_the_scheme_of_its_first_source(run, plain):
    save_base(plain, "int8")
    fa.save(fa.average([plain], [3]), "triple")
    assert "100% of" in run("merge base triple -o out --quantize same").out
    assert fa.load("out").description.config == fa.load("base").description.config
    np.testing.assert_allclose(values("out"), 2 * plain[FIRST].data(), atol=0.06)


def test_same_refuses_what_it_cannot_write(run, plain):
    save_adapter(0.3)
    base = fa.quantize(plain, "int8")
    fa.save(base | {f"{FIRST}_zero_point": np.zeros((ROWS, 1), np.int8)}, "base")
    assert run("convert base out --lora lora --quantize same").is_error("weight_zero_point")
    config = {"quantization_config": {"quant_method": "gptq"}}
    fa.save(with_config(fa.WeightMap({"a.qweight": np.zeros((2, 2), np.int32)}), config), "gptq")
    assert run("convert gptq out --quantize same").is_error("gptq", "cannot be written")
    assert not Path("out").exists()
