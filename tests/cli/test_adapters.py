import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.models.adapters import by_hand, update
from tests.support import same_weights

CODES = np.float32([[1, 2, 3], [4, 5, 6]]).astype(ml_dtypes.float8_e4m3fn)
VALUES = CODES.astype("f4") * np.float32([0.5, 0.5, 4])


def quantized_folder():
    fa.save({"q.weight": CODES, "q.weight_scale_inv": np.float32([[0.5, 4]])}, "q")
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    Path("q/config.json").write_text(
        json.dumps({"dtype": "float16", "quantization_config": settings})
    )


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def test_a_dtype_dequantizes_before_it_selects_and_corrects_the_config(run):
    quantized_folder()
    for line in ("convert q out", "convert q out --force --select *.weight", "convert q q --force"):
        assert run(f"{line} --dtype float32")[::2] == (0, "")
        same_weights(fa.load(line.split()[2]), {"q.weight": VALUES})
        assert config(line.split()[2]) == {"dtype": "float32"}


def test_adapters_are_merged_in_order_each_at_its_scale_and_rounded_at_the_end(run):
    quantized_folder()
    x, y = (
        update(by_hand({"q.weight": CODES}, seed=seed, folder=Path(name))[0], "q")
        for seed, name in enumerate("xy")
    )
    for scales, total in [("", x + y), ("2", 2 * (x + y)), ("2 -1", 2 * x - y)]:
        more = [word for scale in scales.split() for word in ("--lora-scale", scale)]
        assert run("convert q out --lora x --lora y --dtype float32 --force", *more).status == 0
        np.testing.assert_allclose(fa.load("out")["q.weight"].data(), VALUES + total, atol=1e-5)
    assert run("convert q half --lora x")[::2] == (0, "")
    assert fa.load("half")["q.weight"].dtype == np.float16 and config("half") == {
        "dtype": "float16"
    }


def test_an_adapter_that_does_not_fit_leaves_no_output(run):
    by_hand({"q.weight": CODES}, folder=Path("x"))
    assert run("convert a out --lora x").is_error("adapter x", '"q.weight"')
    assert run("convert a out --lora a").is_error("adapter_config.json")
    assert run("convert a out --lora nowhere").is_error("nowhere")
    assert run("convert a out --lora-scale 2").is_error("--lora-scale")
    assert run("convert a out --lora x --lora-scale nan").is_error("finite")
    assert not os.path.exists("out")


def test_a_resized_model_gets_the_adapters_tokenizer_or_a_warning(run):
    fa.save({"q.weight": VALUES, "wte.weight": np.ones((2, 3))}, "a")
    adapter, _ = by_hand({"q.weight": CODES}, folder=Path("x"))
    fa.save(adapter | {"base_model.model.wte.weight": np.ones((4, 3))}, "x")
    assert "Save the tokenizer" in run("convert a out --lora x").err
    for name in ("tokenizer_config.json", "tokenizer.json", "README.md"):
        Path("x", name).write_text("{}")
    assert run("convert a new --lora x")[::2] == (0, "")
    for folder in ("new", "out", "a"):
        assert folder == "new" or run(f"convert a {folder} --lora x --force").status == 0
        files = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
        assert {*os.listdir(folder)} == files and config(folder)["vocab_size"] == 4


def test_a_merge_dequantizes_its_sources_and_corrects_the_config(run):
    quantized_folder()
    assert run("merge q q -o out --coefficients 1 2")[::2] == (0, "")
    same_weights(fa.load("out"), {"q.weight": (3 * VALUES).astype("float16")})
    assert config("out") == {"dtype": "float16"}


def test_scales_are_selected_renamed_and_excluded_with_their_codes(run):
    quantized_folder()
    assert run("convert q out --select *.weight --rename ^q.weight$ k.weight")[::2] == (0, "")
    assert list(fa.load("out")) == ["k.weight", "k.weight_scale_inv"]
    assert config("out") == config("q")
    assert run("convert q bare --exclude *scale*").is_error("q.weight_scale_inv", "--dtype")
    fa.save(fa.load("q") | {"norm": np.ones(2, np.float16)}, "q")
    assert run("convert q rest --exclude q.weight")[::2] == (0, "")
    assert list(fa.load("rest")) == ["norm"] and config("rest") == {"dtype": "float16"}


def test_diff_compares_dequantized_values_and_says_so(run):
    quantized_folder()
    run("convert q plain --dtype bfloat16")
    outcome = run("diff plain q")
    assert outcome.status == 0 and "q is dequantized to bfloat16" in outcome.out
    halved = {
        "q.weight": CODES * CODES.dtype.type(2),
        "q.weight_scale_inv": np.float32([[0.25, 2]]),
    }
    fa.save(fa.load("q") | halved, "same")
    assert run("diff q same").status == 0
    for name, scale in (("q", 1), ("same", 2)):
        fa.save(fa.load(name) | {"q.input_scale": np.float32(scale)}, name)
    assert run("diff q same --json").json()["different"] == ["q.input_scale"]
    fa.save({"q.qweight": np.ones((2, 3), np.int32), "q.scales": VALUES}, "gptq")
    assert run("diff plain gptq").is_error("GPTQ")
    assert "compared as stored" in run("diff gptq gptq").out


@pytest.mark.parametrize("by_command", [True, False])
def test_the_special_tokens_and_generation_config_are_the_adapters(run, by_command):
    def fold(folder):
        if by_command:
            assert run(f"convert a {folder} --lora x").status == 0
        else:
            merged = pickle.loads(pickle.dumps(fa.apply_lora(fa.load("a"), "x")))
            fa.save(merged, folder, side_files_from="a")
        return json.loads(Path(folder, "generation_config.json").read_text())

    fa.save({"q.weight": VALUES}, "a", config={"eos_token_id": 0, "num_beams": 2})
    by_hand({"q.weight": CODES}, folder=Path("x"))
    Path("x/vocab.json").write_text('{"</s>": 0, "<pad>": 1}')
    Path("x/added_tokens.json").write_text('{"<done>": 7}')
    tokens = {"eos_token": {"content": "<done>"}, "pad_token": "<pad>", "bos_token": None}
    Path("x/tokenizer_config.json").write_text(json.dumps(tokens))
    assert fold("made") == {"eos_token_id": [7, 0], "pad_token_id": 1, "num_beams": 2}
    assert config("made") == config("a") | {"eos_token_id": 7, "pad_token_id": 1}
    assert not Path("made/vocab.txt").exists()
    Path("a/generation_config.json").write_text('{"eos_token_id": [0, 3], "top_k": 1}')
    assert fold("changed") == {"eos_token_id": [7, 0, 3], "pad_token_id": 1, "top_k": 1}
    Path("x/generation_config.json").write_text('{"eos_token_id": 7, "pad_token_id": 1}')
    assert fold("own") == {"eos_token_id": 7, "pad_token_id": 1}


def test_a_users_own_tokenizer_is_not_replaced_by_the_adapters(run):
    fa.save({"q.weight": VALUES}, "a")
    by_hand({"q.weight": CODES}, folder=Path("x"))
    for folder, tokens in [("x", "a\nb"), ("mine", "a\nb\nc"), ("older", "a")]:
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "vocab.txt").write_text(tokens)
        Path(folder, "tokenizer_config.json").write_text("{}")
    merged = fa.apply_lora(fa.load("a"), "x")
    for source, expected in [("a", "x"), ("mine", "mine"), ("older", "x")]:
        fa.save(merged, f"from-{source}", side_files_from=source)
        assert (
            Path(f"from-{source}/vocab.txt").read_text() == Path(expected, "vocab.txt").read_text()
        )
    with pytest.warns(UserWarning, match="tokenizer in .*older was kept"):
        fa.save(merged, "older")
    assert Path("older/vocab.txt").read_text() == "a"
