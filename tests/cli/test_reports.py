"""What `inspect`, `diff` and `digest` make of many layers, and of several parts."""

import re
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.weights.name_patterns import group_layers
from tests.checkpoints.test_folders import fill
from tests.cli.test_folders import PIPELINE


def layers(count=12, **changed):
    weights = {
        f"h.{i}.{k}.weight": np.float32([i, 1]) for i in range(count) for k in ("ln_1", "mlp")
    }
    return weights | {f"h.{key[1:]}.mlp.weight": np.float32(x) for key, x in changed.items()}


def expanded(label):
    def numbers(text):
        ranges = [item.split("..") for item in text.split(",")]
        return [str(n) for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)]

    parts = [numbers(x) if i % 2 else [x] for i, x in enumerate(re.split(r"[{}]", label))]
    return sorted(map("".join, product(*parts)))


def test_a_grouped_row_expands_to_exactly_its_names():
    rng = np.random.default_rng(0)
    forms = ["h.{}.e.{}.w", "h.{}.ln_{}", "Dense_{}/kernel", "{}", "h.0{}.w"]
    for share in (0.3, 0.8, 1):
        names = [form.format(*n) for form in forms for n in np.ndindex(12, 3)]
        kinds = {name: rng.random() < share for name in names if rng.random() < share}
        rows = group_layers(kinds)
        assert sorted(name for row in rows.values() for name in row) == sorted(kinds)
        for label, row in rows.items():
            assert expanded(label) == sorted(row) and len({kinds[name] for name in row}) == 1
    assert list(rows)[:2] == ["h.{0..11}.e.{0..2}.w", "h.{0..11}.ln_0"]
    assert len(group_layers(dict.fromkeys(["h.0", "h.1", "h.{0,1}"]))) == 3


def test_layers_are_grouped_on_a_terminal_and_not_in_a_pipe(run, monkeypatch):
    fa.save(layers(), "c")
    fa.save(fa.average([layers()], [2]), "d")
    piped = [run(line) for line in ("inspect c", "diff c d")]
    assert all("h.7.mlp.weight" in outcome.out for outcome in piped)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert [run(f"{line} --no-fold") for line in ("inspect c", "diff c d")] == piped
    row = run("inspect c --stats").out.splitlines()[2]
    assert " ".join(row.split()) == "h.{0..11}.mlp.weight (2,) float32 12 x 8 B 0 11 3.25 0 0"
    row = run("diff c d").out.splitlines()[2]
    assert row.split() == ["h.{0..11}.mlp.weight", "23", "11", "0.5", "0.5"]


def test_the_tensors_that_hold_nan_or_infinity_are_named_and_not_grouped(run):
    fa.save(layers(n3=[np.nan, 1], n4=[np.nan, np.nan], n9=[1, np.inf]), "c")
    fa.save(layers(n3=[np.nan, 1], n4=[np.nan, 1]), "d")
    out = run("inspect c --stats --fold").out
    assert 'NaN in "h.{3,4}.mlp.weight"\ninfinity in "h.9.mlp.weight"' in out
    assert "h.{0..2,5..8,10,11}.mlp.weight" in out
    status, out, _ = run("diff d d")
    assert status == 0 and 'NaN or infinity in d: "h.3.mlp.weight", "h.4.mlp.weight"' in out
    assert run("diff c d --json").json()["not_finite"] == {
        "a": [f"h.{i}.mlp.weight" for i in (3, 4, 9)],
        "b": [f"h.{i}.mlp.weight" for i in (3, 4)],
    }
    assert "NaN" not in run("diff a b.safetensors").out


def test_select_narrows_a_report_and_must_match(run):
    assert list(run("inspect a --select *1.w --select ids --json").json()["tensors"]) == [
        "h.1.w",
        "ids",
    ]
    assert run("diff a b.safetensors --select ids") == (0, "equal: 1 tensor\n", "")
    fa.save({"new": np.ones(1)}, "c")
    assert run("diff a c --select new --json").json()["unexpected"] == ["new"]
    for command in ("inspect a", "diff a a"):
        assert run(f"{command} --select ids --select typo").is_error('"typo" matches none')


def test_digest_prints_the_digest(run):
    assert run("digest a") == (0, fa.digest(fa.load("a")) + "\n", "")
    assert run("digest absent").is_error("absent")


def test_a_report_covers_every_part_of_a_pipeline(run):
    for folder in "pq":
        fill(folder, PIPELINE)
    names = [f"{part}/{name}" for part in ("unet", "vae") for name in fa.load(f"p/{part}")]
    report = run("inspect p --stats --json").json()
    assert list(report["tensors"]) == names and list(report["parts"]) == ["unet", "vae"]
    assert "\nvae: " in run("inspect p").out
    assert run("diff p q").status == 0 and run("digest p") == run("digest q")
    run("merge p/vae -o q/vae --force --coefficients 2")
    assert run("diff p q --json").json()["different"] == [n for n in names if "vae/" in n]
    assert run("diff p q --select unet/*").status == 0 and run("digest p") != run("digest q")
    assert run("diff p a --json").json()["missing"] == names


def test_the_dense_module_of_a_sentence_transformer_counts(run):
    modules = [{"path": "", "type": "s.Transformer"}, {"path": "2_Dense", "type": "s.Dense"}]
    for folder, dense in ("p", 1), ("q", 2):
        fill(folder, {"modules.json": modules, "model.safetensors": 1})
        fa.save({"linear.weight": np.float32([dense])}, f"{folder}/2_Dense")
    assert run("diff p p")[::2] == (0, "")
    assert run("diff p q --json").json()["different"] == ["2_Dense/linear.weight"]
    assert list(run("inspect p --json").json()["parts"]) == [".", "2_Dense"]


@pytest.mark.slow
def test_the_plot_of_a_model_is_a_grid_of_layer_by_kind(run):
    odd = {r"$\bad{$.0.x": np.ones(1), "head.w": np.ones(1)}
    fa.save(layers(n1=[1.25, 1], n2=[np.nan, 1], n3=[1], n4=[4.01, 1]) | odd, "c")
    fa.save(layers(), "d")
    assert run("diff c d --plot map.svg --atol 0.1")[::2] == (1, "")
    texts = re.findall(r"<!-- (.*) -->", Path("map.svg").read_text())
    assert [texts.count(x) for x in ("h.N", "mlp.weight", "=", "!", "x", "a")] == [
        1,
        1,
        20,
        1,
        2,
        2,
    ]
    assert {"18%", "(0.24%)", "11", "head.*", r"$\bad{$.N"} <= set(texts)
    assert run("diff d d --plot same.png")[::2] == (0, "")


@pytest.mark.slow
def test_the_plot_of_a_huge_model_keeps_its_size_and_its_worst_tensor(run):
    weights = {f"h.{i}.experts.{e}.w": np.ones(1) for i in range(300) for e in (i, i + 1)}
    fa.save(weights, "c")
    fa.save(weights | {"h.200.experts.200.w": np.full(1, np.nan)}, "d")
    assert run("diff c d --plot map.svg")[::2] == (1, "")
    texts = re.findall(r"<!-- (.*) -->", Path("map.svg").read_text())
    assert {"experts.*.w", "!"} <= set(texts) and len(texts) < 50
