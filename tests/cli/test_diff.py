import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import float_array as fa


def test_it_exits_with_0_if_equal_1_if_not_and_2_on_an_error(run):
    assert run("diff a a") == (0, "equal: 3 tensors\n", "")
    status, out, _ = run("diff a b.safetensors")
    assert status == 1 and "different: 2 of 3 tensors" in out
    assert out.splitlines()[1].split() == ["h.0.w", "4", "4", "0.5", "0.5"]
    assert run("diff a absent").is_error("absent")
    assert run("diff a a --atol -1").is_error("at least 0")


def test_tolerances_and_dtypes_are_reported(run):
    assert run("diff a b.safetensors --atol 3.9").status == 1
    for tolerance in ("--atol 4", "--rtol 0.5"):
        status, out, _ = run(f"diff a b.safetensors {tolerance}")
        assert status == 0 and "at most 4 apart" in out
    run("convert a half --dtype float16")
    assert run("diff a half").out == "float32 against float16 in 2 tensors\nequal: 3 tensors\n"


def test_the_json_is_strict_and_complete(run):
    fa.save({"h.0.w": np.ones(4), "h.1.w": np.float32([np.nan]), "new": np.ones(1)}, "c")
    outcome = run("diff a c --json")
    report = outcome.json()
    assert (outcome.status, report["ok"]) == (1, False)
    assert (report["missing"], report["unexpected"]) == (["ids"], ["new"])
    assert report["different"] == ["h.0.w", "h.1.w"]
    assert report["tensors"]["h.0.w"]["mismatch"] == "shape (2, 2) against (4,)"
    assert report["tensors"]["h.1.w"]["absolute"] == "Infinity"
    assert 'only in a: "ids"\nonly in c: "new"' in run("diff a c").out


@pytest.mark.slow
def test_the_plot_has_a_row_for_each_tensor_whatever_its_name_and_difference(run):
    one = np.ones(1)
    fa.save({r"$\bad{$ <x>": one, "same": one, "nan": one, "bent": one}, "c")
    fa.save({r"$\bad{$ <x>": one * 2, "same": one, "nan": one * np.nan, "bent": one[None]}, "d")
    assert run("diff c d --plot drift.svg")[::2] == (1, "")
    ElementTree.parse("drift.svg")
    for text in (r"$\bad{$ &lt;x&gt;", "same", "infinite", "shape (1,) against (1, 1)", "3 of 4"):
        assert text in Path("drift.svg").read_text()
    assert run("diff a c --plot none.png")[::2] == (1, "")
    assert Path("none.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_plot_that_cannot_be_made_is_refused_before_the_work(run, monkeypatch):
    Path("old.png").write_text("mine")
    assert run("diff absent a --plot old.png").is_error("old.png exists", "--force")
    assert run("diff absent a --plot drift.txt").is_error(".png")
    assert run("diff absent a --plot nowhere/drift.png").is_error("nowhere")
    assert run("diff a a --plot old.png --force").status == 0
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert run("diff absent a --plot new.png").is_error('"plot" extra')


def test_plain_values_count_and_metadata_is_only_named(run):
    for step in (1, 2):
        fa.save({"w": np.ones(1), "step": step}, f"s{step}", metadata={"by": str(step)})
    status, out, _ = run("diff s1 s2")
    assert status == 1 and 'value "step": 1 against 2' in out and 'differs in "by"' in out
    report = run("diff s1 s2 --json").json()
    assert (report["values"], report["metadata"]) == ({"step": "1 against 2"}, ["by"])
    assert run("diff s1 s1").out == "equal: 1 tensor and 1 plain value\n"


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_files_with_something_skipped_are_not_called_equal(run):
    np.savez("words.npz", w=np.ones(1), text=np.array(["a"]))
    status, out, _ = run("diff words.npz words.npz")
    assert status == 1 and 'not compared: "text"' in out and "equal" not in out
    for command in ("diff words.npz words.npz", "inspect words.npz"):
        assert run(f"{command} --json").json()["skipped"] == [{"name": "text", "kind": "dtype <U1"}]


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_flipped_bit_in_an_npz_file_fails_its_checksum(run, size):
    np.savez("bent.npz", w=np.append(np.zeros(size), 0.1))
    content = Path("bent.npz").read_bytes()
    Path("bent.npz").write_bytes(content.replace(np.float64(0.1).tobytes(), bytes(8)))
    for command in ("diff bent.npz bent.npz", "inspect bent.npz --stats"):
        assert run(command).is_error('"w.npy" fails its checksum')
