"""The methods of `merge`, and how it and `diff` align the names of a base with its fine-tune."""

import os

import numpy as np
import pytest

import float_array as fa
from tests.cli.test_adapters import VALUES, config, quantized_folder
from tests.models.libraries import skip_without_torch
from tests.models.test_merge import family
from tests.support import model_folder, same_weights

NAMES = ["wte.weight", "h.0.attn.c_attn.bias", "h.1.LayerNorm.weight"]


def save_family():
    """As fine-tunes "x" and "y" are saved today, and as their "base" was published."""
    x, y, base = (
        dict(zip(NAMES, arrays, strict=True))
        for arrays in zip(*[family((6, 4), seed=i) for i in range(3)], strict=True)
    )
    x, y, aligned = ({f"transformer.{n}": w[n] for n in w} for w in (x, y, base))
    base["h.1.LayerNorm.gamma"] = base.pop("h.1.LayerNorm.weight")
    base |= {"h.0.attn.bias": np.ones((1, 1, 2, 2), "f"), "h.0.position_ids": np.arange(2)}
    for name, weights in ("x", x), ("y", y), ("base", base), ("aligned", aligned):
        fa.save(weights, name)
    return x, y, aligned


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("slerp --t 0.2", {"t": 0.2}),
        ("task_arithmetic --base base --scale -0.5", {"scale": -0.5}),
        (
            "ties --base base --density 0.4 --coefficients 1 2",
            {"density": 0.4, "coefficients": [1, 2]},
        ),
        ("dare --density 0.4,0.7 --seed 3 --base base", {"density": [0.4, 0.7], "seed": 3}),
        (
            "dare_ties --base base --density .4 --dtype float16",
            {"density": 0.4, "dtype": "float16"},
        ),
    ],
)
def test_the_flags_are_the_options_of_the_function(run, flags, options):
    x, y, base = save_family()
    status, _, err = run(f"merge x y -o out --method {flags}")
    has_base = "--base" in flags
    expected = fa.merge([x, y], flags.split()[0], base=base if has_base else None, **options)
    same_weights(fa.load("out"), expected)
    said = ['base lacks the prefix "transformer."', '"gamma"', '"h.0.attn.bias"']
    assert status == 0 and [part in err for part in said] == [has_base] * 3


def test_the_result_has_the_names_of_the_first_source(run):
    save_family()
    assert 'base lacks the prefix "transformer."' in run("merge base x -o out").err
    assert set(fa.load("out")) == {*NAMES[:2], "h.1.LayerNorm.gamma"}


def test_diff_aligns_names_in_both_directions_reports_it_and_can_turn_it_off(run):
    save_family()
    for pair in ("base aligned", "aligned base"):
        status, out, _ = run(f"diff {pair}")
        assert (
            status == 0 and out.count("names aligned: ") == 3 and out.endswith("equal: 3 tensors\n")
        )
        assert len(run(f"diff {pair} --json").json()["lined_up"]) == 3
        status, out, _ = run(f"diff {pair} --exact-names")
        assert status == 1 and "8 on one side only" in out
    assert "different: 3 of 3 tensors\n" in run("diff x base").out


@pytest.mark.parametrize(
    "names",
    [
        ["student.w", "student.v", "teacher.w", "teacher.v"],  # either would do
        ["head.w", "head.u"],  # too few match
        ["h.0.w", "h.0.v"],  # one layer is no model
    ],
)
def test_no_prefix_is_guessed(run, names):
    fa.save(dict.fromkeys("wv", np.ones(1)), "c")
    fa.save(dict.fromkeys(names, np.ones(1)), "d")
    assert "different: 0 of 0" in run("diff c d").out


def test_a_real_bias_is_not_taken_for_a_mask(run):
    fa.save(dict(fa.load("a")) | {"h.0.attn.bias": np.ones(3)}, "c")
    assert run("diff a c").status == 1 and run("merge a c -o out").is_error("h.0.attn.bias")


def test_a_head_under_a_second_name_counts_only_if_it_is_not_the_embedding(run):
    x, y, _ = save_family()
    fa.save(x | {"lm_head.weight": x["transformer.wte.weight"]}, "tied")
    fa.save(x | {"lm_head.weight": y["transformer.wte.weight"]}, "untied")
    assert run("diff x tied").status == run("diff tied x").status == 0
    assert run("diff x untied").status == run("diff untied x").status == 1
    assert "second name" in run("merge tied y -o out").err
    assert fa.compare({"w": fa.load("out")["lm_head.weight"]}, {"w": fa.load("out")[next(iter(x))]})
    assert run("merge y tied -o less").status == 0 and "lm_head.weight" not in fa.load("less")
    assert run("merge y untied -o new").is_error('also has "lm_head.weight"')


def test_a_base_may_have_a_head_of_its_own_but_nothing_else(run):
    x, _, base = save_family()
    line = "--method task_arithmetic -o out --force"
    fa.save(base | {"cls.predictions.bias": np.ones(6)}, "headed")
    assert '"cls.predictions.bias"' in run(f"merge x --base headed {line}").err
    assert fa.compare(fa.load("out"), x, atol=1e-6)
    fa.save(base | {"transformer.h.2.w": np.ones(6)}, "deeper")
    assert run(f"merge x --base deeper {line}").is_error('deeper also has "transformer.h.2.w"')
    assert run(f"merge headed --base x {line}").is_error('x lacks "cls.predictions.bias"')


def test_unequal_vocabularies_and_unused_flags_are_errors(run):
    x, _, _ = save_family()
    fa.save(x | {"transformer.wte.weight": np.ones((9, 4), "f")}, "wide")
    assert run("merge wide base -o out").is_error("vocabulary of 6 tokens, not 9")
    assert run("merge absent absent -o out --density 0.5").is_error('no use for "density"')
    assert run("merge absent -o out --method ties --density 0.5").is_error("needs a base")
    assert not os.path.exists("out")


def test_quantized_sources_are_dequantized_and_the_config_is_corrected(run):
    quantized_folder()
    fa.save({"q.weight": 3 * VALUES}, "plain")
    for flag, dtype in ("", "float16"), ("--dtype float32", "float32"):
        assert run(f"merge q plain -o out --force {flag}").status == 0
        same_weights(fa.load("out"), {"q.weight": (2 * VALUES).astype(dtype)})
        assert config("out") == {"dtype": dtype}
    assert run("merge plain --base q -o new --method task_arithmetic --scale 0.5").status == 0
    same_weights(fa.load("new"), {"q.weight": 2 * VALUES})


@pytest.mark.slow
def test_a_published_base_and_its_fine_tune_merge_to_a_model_that_transformers_loads(run):
    skip_without_torch()
    import torch
    from transformers import AutoModelForMaskedLM

    base = str(model_folder("sentence-transformers/all-MiniLM-L6-v2"))
    model = AutoModelForMaskedLM.from_pretrained(base)  # has a prefix, and no position_ids
    layer = model.bert.encoder.layer[2].output.dense
    before = layer.weight.detach().clone()
    layer.weight.data += 1
    model.save_pretrained("tuned")
    report = run("diff tuned --json", base).json()
    assert report["different"] == ["bert.encoder.layer.2.output.dense.weight"]
    run("convert tuned body --select bert.*")
    outcome = run("merge body -o out --method task_arithmetic --scale 0.5 --base", base)
    assert outcome.status == 0 and 'lacks the prefix "bert."' in outcome.err
    merged = AutoModelForMaskedLM.from_pretrained("out").bert.encoder.layer[2].output.dense
    assert torch.allclose(merged.weight, before + 0.5, atol=1e-6)
