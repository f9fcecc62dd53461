"""A map's config, and how a save makes it agree with the tensors."""

import io
import json
import pickle
from copy import copy, deepcopy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.support import same_bits

pytestmark = pytest.mark.filterwarnings("error")

EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CODES = np.full((4, 4), 448, ml_dtypes.float8_e4m3fn)
UNTIED = {"tie_word_embeddings": False}
FP8 = {"quant_method": "fp8"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def up(number):
    return f"model.layers.{number}.mlp.up_proj.weight"


def model(folder="a", layers=3, width=4, tensors=(), **entries):
    rng = np.random.default_rng(0)
    weights = {name: rng.random((10, width), np.float32) for name in (EMBED, HEAD)}
    weights |= {up(i): rng.random((width, width), np.float32) for i in range(layers)}
    fa.save(weights | dict(tensors), f"{folder}/model.safetensors")
    config = {"model_type": "llama", "vocab_size": 10, "num_hidden_layers": layers}
    config |= {"hidden_size": width, "tie_word_embeddings": False, "dtype": "float32"} | entries
    Path(folder, "config.json").write_text(json.dumps(config))
    return fa.load(folder)


def fp8(folder="a"):
    tensors = {up(0): CODES, up(0) + "_scale_inv": np.float32(0.5)}
    return model(folder, tensors=tensors, quantization_config=FP8)


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def without(weights, *numbers):
    """As a plain dict, with the later layers moved down."""
    kept = [x for i in range(9) if i not in numbers and (x := weights.get(up(i))) is not None]
    return {EMBED: weights[EMBED], HEAD: weights[HEAD]} | {up(i): x for i, x in enumerate(kept)}


DERIVATIONS = {
    "select": lambda x: x.select("*"),
    "rename": lambda x: x.rename(str.upper),
    "map": lambda x: x.map(lambda _, array: array.T),
    "or": lambda x: x | {"more": np.ones(1)},
    "reflected or": lambda x: {"more": np.ones(1)} | x,
    "or of maps": lambda x: fa.WeightMap({"more": np.ones(1)}) | x,
    "copy": lambda x: x.copy(),
    "copy.copy": copy,
    "deepcopy": deepcopy,
    "snapshot": lambda x: x.snapshot(),
    "materialize": lambda x: x.materialize(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "shared memory": fa.to_shared_memory,
    "cast": lambda x: fa.cast(x, "float32"),
    "average": lambda x: fa.average([x, x]),
    "merge": lambda x: fa.merge([x, x], "slerp"),
    "dequantize": fa.dequantize,
}


@pytest.mark.parametrize("derive", DERIVATIONS.values(), ids=DERIVATIONS)
def test_the_description_stays_with_a_derived_map_which_has_a_config_of_its_own(derive):
    weights = model(rope={"theta": 1})
    known = {"adapter_config": {"r": 2}, "skipped": (("model.hook", "a function"),)}
    weights.description = weights.description._replace(**known)
    weights.config["rope"]["theta"] = 2
    derived = derive(weights)
    assert derived.config == read("a") | {"rope": {"theta": 2}}
    assert {key: getattr(derived.description, key) for key in known} == known
    derived.config["rope"]["theta"] = 3
    assert weights.config["rope"] == {"theta": 2}


def test_maps_join_as_dicts_do():
    a, b = fa.WeightMap({"x": 1, "y": 2}, {"m": "a"}), fa.WeightMap({"y": 3, "z": 4}, {"m": "b"})
    assert {k: x.item() for k, x in (a | b).items()} == {"x": 1, "y": 3, "z": 4}
    assert (a | b).metadata == {"m": "b"} and list(a) == ["x", "y"] and a.config is None
    same = a
    a |= {"w": 5}
    assert a is same and list(a) == ["x", "y", "w"]
    with pytest.raises(TypeError):
        a | [("v", 1)]


def test_a_config_is_written_as_it_was_loaded_changed_or_set():
    weights = model(note="old")
    fa.save(weights, "loaded")
    assert read("loaded") == read("a")
    weights.config["note"] = "new"
    future = fa.save_async(weights, "changed", side_files_from="a", config={"hidden_size": None})
    weights.config["note"] = "later"
    future.result()
    assert read("changed")["note"] == "new" and "hidden_size" not in read("changed")
    plain = fa.WeightMap(dict(weights))
    plain.config = {"model_type": "mistral", "vocab_size": 99}
    fa.save(plain, "set", side_files_from="a")
    assert read("set") == {"model_type": "mistral", "vocab_size": 10} | UNTIED
    fa.save(weights, "alone/model.safetensors")
    assert not Path("alone/config.json").exists()


def test_an_explicit_entry_wins_and_may_lead_into_a_section():
    weights = model(text_config={"note": 1})
    fa.save(weights, "out", config={"vocab_size": 99, "dtype": "float16", "text_config.note": 2})
    assert read("out") == read("a") | {
        "vocab_size": 99,
        "dtype": "float16",
        "text_config": {"note": 2},
    }


def test_a_config_that_cannot_be_written_is_refused_before_any_output():
    weights = model()
    for config in ({"a": object()}, [1], {1: 2}):
        with pytest.raises(fa.DTypeError, match="config"):
            fa.save(weights, "out", config=config)
    with pytest.raises(fa.FormatError, match="file object"):
        fa.save(weights, io.BytesIO(), config={"a": 1})
    with pytest.raises(fa.DTypeError, match="to_dict"):
        weights.config = object()
    assert not Path("out").exists()


def test_a_config_at_the_destination_stays_unless_it_is_of_the_model_that_is_replaced():
    Path("prepared").mkdir()
    Path("prepared/config.json").write_text('{"model_type": "port", "vocab_size": 1}')
    fa.save(model(), "prepared")
    assert read("prepared") == {"model_type": "port", "vocab_size": 10} | UNTIED
    with pytest.warns(UserWarning, match="was kept.*model_type"):
        fa.save(fa.load("a"), "prepared")
    fa.save(model("more", tensors={"norm": np.ones(1, "f4")}, model_type="qwen3"), "prepared")
    assert read("prepared") == read("more")


def test_another_programs_config_is_left_alone():
    weights = dict(model())
    Path("run").mkdir()
    Path("run/config.json").write_text(text := '{"num_layers": 7, "vocab_size": 3, "lr": 1e-3}')
    fa.save(weights, "run")
    assert Path("run/config.json").read_text() == text


def test_the_entries_for_each_layer_follow_the_layers():
    kinds = {"layer_types": [*"abcd"], "mlp_only_layers": [1, 3], "first_k_dense_replace": 2}
    weights = model(layers=4, **kinds, depths=[1, 2, 3, 4], per_layer_config={"03": {"x": 1}})
    fa.save(without(weights, 1), "out", side_files_from="a")
    assert read("out") == read("a") | {
        "num_hidden_layers": 3,
        "layer_types": [*"acd"],
        "mlp_only_layers": [2],
        "first_k_dense_replace": 1,
        "per_layer_config": {"2": {"x": 1}},
    }
    swapped = fa.cast(weights, "float16").rename({up(0): up(1), up(1): up(0)})
    for _ in range(2):
        fa.save(swapped, "swapped", side_files_from="a")
        assert read("swapped")["layer_types"] == [*"bacd"]
    fa.save(
        dict(weights) | {up(0): weights[up(1)], up(1): weights[up(0)]}, "d", side_files_from="a"
    )
    assert read("d")["layer_types"] == [*"bacd"]
    first = weights.select(EMBED, HEAD, up("{0,1}"))
    first.config["num_hidden_layers"] = 2
    fa.save(first, "counted")
    assert read("counted")["layer_types"] == [*"ab"]
    with pytest.warns(UserWarning, match="taken to be the first"):
        copies = {name: x.data().copy() for name, x in without(weights, 1).items()}
        fa.save(copies, "guessed", side_files_from="a")
    with pytest.warns(UserWarning, match="sliding_window_pattern"):
        fa.save(without(model(sliding_window_pattern=2), 1), "moved", side_files_from="a")


def test_layers_with_gaps_are_refused_as_a_model_and_saved_as_a_part():
    part = model().select(EMBED, HEAD, up(0), up(2))
    with pytest.raises(fa.ShapeError, match=r"layers \{0,2\}.*Renumber"):
        fa.save(part, "out", side_files_from="a")
    assert not Path("out").exists()
    with pytest.warns(UserWarning, match="No config.json"):
        fa.save(part, "out")
    assert list(fa.load("out")) == sorted(part) and fa.load("out").config is None
    fa.save(part, "stage", side_files_from="a", config={"num_hidden_layers": 3})
    assert read("stage") == read("a")


def test_a_copy_keeps_a_config_that_counts_layers_in_an_unusual_way():
    mtp_layer = {
        up(3): np.ones((4, 4), "f4"),
        "model.layers.3.eh_proj.weight": np.ones((4, 8), "f4"),
    }
    fa.save(dict(model(tensors=mtp_layer)), "draft", side_files_from="a")
    assert read("draft") == read("a")
    novel = model("b", model_type="novel", num_hidden_layers=6, vocab_size=8)
    fa.save(fa.cast(novel, "float32"), "copy", side_files_from="b")
    assert read("copy") == read("b")


def test_the_tie_follows_the_head():
    weights = dict(model(tie_word_embeddings=True))
    for head, tied in [(weights[EMBED].data().copy(), True), (weights[HEAD], False)]:
        fa.save(weights | {HEAD: head}, "out", side_files_from="a")
        assert read("out")["tie_word_embeddings"] is tied
    with pytest.warns(UserWarning, match="Resize both"):
        fa.save(weights | {EMBED: weights[EMBED][:5]}, "half", side_files_from="a")


def test_a_published_version_gets_a_config_that_agrees():
    with fa.Channel("run") as channel:
        channel.publish(dict(fa.dequantize(fp8(), "float32")), side_files_from="a")
    assert "quantization_config" not in fa.load("run").config


def test_quantization_entries_are_removed_exactly_when_the_codes_are():
    weights, notes = fp8(), ["hf_quant_config.json", "quantize_config.json", "recipe.yaml"]
    for name in notes:
        Path("a", name).write_text('{"QuantizationModifier": 1}')
    Path("a/params.json").write_text('{"dim": 4, "quantization": {"qformat_weight": "fp8_e4m3"}}')
    fa.save(dict(weights), "copy", side_files_from="a")
    assert read("copy") == read("a") and all(Path("copy", name).exists() for name in notes)
    for folder in ("plain", "copy"):
        fa.save(dict(fa.dequantize(weights)), folder, side_files_from="a")
        assert "quantization_config" not in read(folder)
        assert read(folder, "params.json") == {"dim": 4}
        assert not any(Path(folder, name).exists() for name in notes)


def test_a_quantized_map_says_so_in_a_plain_models_config_and_needs_its_scales():
    weights = fp8()
    model("plain")
    fa.save(weights, "out", side_files_from="plain")
    assert read("out")["quantization_config"] == FP8
    with pytest.raises(fa.DTypeError, match="without scales"):
        codes = {name: x for name, x in weights.items() if "scale" not in name}
        fa.save(codes, "bare", side_files_from="a")


def test_a_model_that_is_quantized_as_it_loads_stays_so():
    online = {"quant_method": "bitnet", "quantization_mode": "online"}
    fa.save(dict(model(quantization_config=online)), "out", side_files_from="a")
    assert read("out") == read("a")


@pytest.mark.parametrize(
    ("scales", "marker"),
    [
        (["qscale_weight", "qscale_act"], {}),
        (["scale_weight", "scale_input"], {"scaled_fp8": CODES[0, :0]}),
        (["weight_scale", "input_scale"], {"q.comfy_quant": np.ones(3, np.uint8)}),
    ],
)
def test_mistrals_and_comfyuis_scales_are_applied(scales, marker):
    tensors = {"q.weight": CODES, **{f"q.{x}": np.float32(0.5) for x in scales}, **marker}
    plain = fa.dequantize(fa.WeightMap(tensors, {"_quantization_metadata": "{}"}), "float32")
    assert list(plain) == ["q.weight"] and not plain.metadata
    same_bits(plain["q.weight"], np.full((4, 4), 224, np.float32))
    with pytest.raises(fa.DTypeError, match="no scales of a kind that is known"):
        fa.dequantize({"q.weight": CODES, "q.novel_scale_factor": np.float32(0.5)})


def test_a_cast_keeps_and_names_what_a_release_keeps_in_float32():
    gate = "model.layers.0.mlp.router.weight"
    weights = fa.cast(model(), "bfloat16") | {gate: np.ones((2, 4), np.float32)}
    for make in (fa.cast, lambda x, dtype: fa.average([x, x], dtype=dtype)):
        with pytest.warns(UserWarning, match=f'Kept in float32.*"{gate}"'):
            half = make(weights, "float16")
        assert {n for n, x in half.items() if x.dtype != np.float16} == {gate}
        assert half.config["dtype"] == "float16"
    assert fa.cast(weights, "float16", keep_float32=False)[gate].dtype == np.float16
    assert fa.cast(dict(weights), "float16")[gate].dtype == np.float16  # a dict has no config


def test_a_base_whose_head_is_tied_merges_with_a_model_that_has_its_own():
    tuned, base = model("tuned"), model("base", tie_word_embeddings=True)
    del base[HEAD]
    for maps in ([tuned, base], [base, tuned]):
        mean = fa.average(maps)
        same_bits(mean[HEAD], (tuned[HEAD].data() + base[EMBED].data()) / 2)
        assert mean.config["tie_word_embeddings"] is False
    assert HEAD in fa.merge([tuned], "ties", base=base, density=0.5) and HEAD not in base


def test_an_error_names_each_model_by_its_path_and_groups_its_layers():
    with pytest.raises(fa.ShapeError) as raised:
        fa.average([model("deep", layers=40), model("wide", layers=20, width=6)])
    lines = str(raised.value).splitlines()
    assert "Against deep" in lines[0] and f'wide lacks "{up("{20..39}")}"' in lines[1]
    assert len(lines) == 5 and f'"{up("{0..19}")}" has shape (6, 6) in wide' in lines[-1]


def test_the_modules_that_are_not_quantized_follow_their_layers_and_their_weights():
    tensors = {up(i): CODES for i in (0, 2, 3)}
    tensors |= {f"{name}_scale": np.float32(0.5) for name in tensors}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["ignore"] = ["lm_head", up(1).removesuffix(".weight")]
    weights = model(layers=4, tensors=tensors, quantization_config=settings)
    later = weights.select(EMBED, HEAD, up("{1..3}")).rename({up(i + 1): up(i) for i in range(3)})
    fa.save(later, "moved")
    assert read("moved")["quantization_config"]["ignore"] == ["lm_head", up(0)[:-7]]
    fa.save(weights.rename({up(2): up(1), up(1): up(2)}), "swapped")
    assert read("swapped")["quantization_config"]["ignore"] == ["lm_head", up(2)[:-7]]
    fa.save(weights | fa.dequantize(weights.select(up(2))), "mixed")
    assert f"{up(2)}_scale" not in fa.load("mixed")
    assert read("mixed")["quantization_config"]["ignore"] == [*settings["ignore"], up(2)[:-7]]


def test_a_save_changes_no_file_that_is_not_of_its_model():
    Path("other").mkdir()
    Path("other/quant_config.json").write_text("{}")
    fa.save({"w": np.ones(1)}, "other")
    assert Path("other/quant_config.json").exists()
    first, before = model().select(up(0)), read("a")
    fa.save(first, "a/first.safetensors", config={"scaling.factor": 2})
    assert read("a") == before | {"scaling": {"factor": 2}}


def test_a_shrunk_vocabulary_loses_its_padding_token_and_mistrals_config_follows():
    weights = dict(model(pad_token_id=9))
    Path("a/params.json").write_text('{"n_layers": 3, "vocab_size": 10}')
    small = without(weights, 2) | {name: weights[name][:5] for name in (EMBED, HEAD)}
    fa.save(small, "out", side_files_from="a")
    assert "pad_token_id" not in read("out")
    assert read("out", "params.json") == {"n_layers": 2, "vocab_size": 5}


def test_masks_do_not_count_as_low_precision_weights():
    half = fa.cast(model(tensors={"mask": np.ones((99, 99), bool)}), "bfloat16")
    assert half[EMBED].dtype.name == "bfloat16"
