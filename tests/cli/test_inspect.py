import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.models.test_cast import packed_file


def test_it_lists_tensors_and_totals(run):
    status, out, err = run("inspect a")
    assert (status, err) == (0, "")
    assert out.splitlines()[1].split() == ["h.0.w", "(2,", "2)", "float32", "16", "B"]
    assert "3 tensors, 8 values, 44 B" in out and "24 B of int64, 20 B of float32" in out
    report = run("inspect a --json").json()
    assert report["tensors"]["ids"] == {"shape": [3], "dtype": "int64", "bytes": 24}
    assert report["totals"] == {"tensors": 3, "values": 8, "bytes": 44}


def test_stats_are_of_the_finite_values_and_count_the_rest(run, tmp_path):
    large = np.random.default_rng(0).random(700_000).astype(ml_dtypes.bfloat16)
    large[[5, 300_000, -1]] = [np.nan, -np.inf, np.nan]
    finite = large.astype(float)[np.isfinite(large.astype(float))]
    expected = {
        "large": (large, [finite.min(), finite.max(), pytest.approx(finite.mean()), 2, 1]),
        "nan": (np.float16(np.nan), [None, None, None, 1, 0]),
        "empty": (np.ones((0, 2)), [None, None, None, 0, 0]),
        "huge": (np.full(9, 1e308), [1e308, 1e308, 1e308, 0, 0]),
        "ids": (np.array([2**62 + 1, 1]), [1, 2**62 + 1, 2.0**61, 0, 0]),
        "mask": (np.array([True, False]), [0, 1, 0.5, 0, 0]),
        "complex": (np.complex64([3 + 4j]), [5, 5, 5, 0, 0]),
        "packed": (fa.load(packed_file(tmp_path / "p.safetensors"))["p"], [None] * 5),
    }
    fa.save({name: values for name, (values, _) in expected.items()}, "odd")
    report = run("inspect odd --stats --json").json()
    for name, (_, statistics) in expected.items():
        assert [
            report["tensors"][name][k] for k in ("min", "max", "mean", "nan", "inf")
        ] == statistics
    status, out, err = run("inspect odd --stats")
    assert (status, err) == (0, "") and "3 NaN, 1 infinite" in out


def test_names_and_metadata_cannot_send_control_codes_to_the_terminal(run):
    fa.save({"a\x1b[2J\nb": np.ones(1)}, "sly", metadata={"\x1b]0;": "\x07"})
    for line in ("inspect sly", "inspect sly --json", "diff a sly", "merge a sly -o out"):
        _, out, err = run(line)
        assert "[2J" in out + err and (out + err).replace("\n", "").isprintable()


def test_an_empty_checkpoint_has_only_totals(run):
    fa.save({}, "none.safetensors")
    assert run("inspect none.safetensors --stats").out == "0 tensors, 0 values, 0 B\n"
