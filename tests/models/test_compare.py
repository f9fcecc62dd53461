import pickle
from math import inf

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.models.test_cast import packed_file
from tests.support import file_tensor

pytestmark = pytest.mark.filterwarnings("error")


def difference(a, b, **tolerances):
    return fa.compare({"w": np.asarray(a)}, {"w": np.asarray(b)}, **tolerances).tensors["w"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_the_statistics_agree_with_numpy_over_many_blocks(dtype, tmp_path):
    rng = np.random.default_rng(0)
    b = rng.standard_normal((600, 1000), np.float32)
    a = (b + np.float32(1e-3) * rng.standard_normal(b.shape, np.float32)).astype(dtype)
    stored = file_tensor(tmp_path / "b.safetensors", b.T.copy()).T
    found = fa.compare({"w": a}, {"w": stored}, rtol=1e-3, atol=1e-3).different["w"]
    a, b = a.astype(np.complex64).real.astype(float), b.astype(float)
    assert found.count == np.count_nonzero(~np.isclose(a, b, rtol=1e-3, atol=1e-3))
    assert (found.absolute, found.relative) == (abs(a - b).max(), (abs(a - b) / abs(b)).max())
    assert found.drift == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b))


@pytest.mark.parametrize("scale", [1, 1e-35, 1e35])
def test_the_drift_counts_the_blocks_that_are_equal_at_any_scale(scale):
    b = np.full(1_000_000, scale, np.float32)
    a = b.copy()
    a[-1] *= 2
    assert difference(a, b).drift == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.float8_e5m2])
def test_nan_equals_nan_at_the_same_position_and_nothing_else(dtype):
    a = np.array([np.nan, np.inf, -np.inf, 0.0, 1], dtype)
    same = difference(a, np.array([-np.nan, np.inf, -np.inf, -0.0, 1], dtype))
    assert (same.count, same.absolute, same.relative, same.drift) == (0, 0, 0, 0)
    assert difference(a, np.array([np.nan, np.inf, -np.inf, 0, 2], dtype)).absolute == 1
    other = difference(a, np.array([1, -np.inf, np.nan, np.inf, np.nan], dtype), rtol=9, atol=9)
    assert (other.count, other.absolute, other.relative) == (5, inf, inf)


def test_a_difference_from_zero_is_infinitely_relative():
    found = difference([1e-9, 0], [0.0, 0], atol=1e-6)
    assert (found.count, found.absolute, found.relative, found.drift) == (0, 1e-9, inf, inf)


def test_integers_are_compared_exactly():
    assert difference([2**62], [2**62 + 1]).absolute == 1
    assert difference(np.uint8([0]), np.uint8([255])).absolute == 255
    assert difference(np.uint64([2**64 - 1]), np.int64([-1])).count == 1
    assert difference([True, False], [True, True]).count == 1


def test_values_within_the_tolerance_are_ok_and_still_measured():
    a, b = {"w": np.float32(1.5), "e": np.ones((0, 2))}, {"w": np.float16(1), "e": np.ones((0, 2))}
    assert not fa.compare(a, b) and not fa.compare(a, b, rtol=0.4).ok
    for found in (fa.compare(a, b, rtol=0.5), fa.compare(a, b, rtol=0.25, atol=0.25)):
        assert found and found.ok and not found.different
        assert found.tensors["w"].absolute == 0.5


def test_names_and_shapes_that_differ_are_reported_and_printed():
    x = np.ones(2)
    found = fa.compare(
        {"gone": x, "bent\x1b[2J": x, "same": x}, {"same": x, "bent\x1b[2J": x[None], "new": x}
    )
    assert (found.ok, found.missing, found.unexpected) == (False, ("gone",), ("new",))
    assert list(found.different) == ["bent\x1b[2J"]
    for part in ("1 of 2", '"gone"', '"new"', "shape (2,) against (1, 2)", r"bent\x1b"):
        assert part in str(found)
    assert not fa.compare({"a": x}, {}) and not fa.compare({}, {"a": x}) and fa.compare({}, {})


def test_packed_tensors_are_compared_by_their_bytes(tmp_path):
    a = fa.load(packed_file(tmp_path / "a.safetensors"))
    b = fa.load(packed_file(tmp_path / "b.safetensors", b"\x12\x35"))
    assert fa.compare(a, a).ok
    assert "1 of the packed bytes" in fa.compare(a, b, atol=9).different["p"].mismatch
    assert "packed" in fa.compare(a, {"p": np.ones(4)}).different["p"].mismatch


def test_it_waits_for_pending_arrays_and_takes_trees():
    pending = fa.submit(np.ones, 3, returns=fa.Spec(3, "float64"))
    assert fa.compare({"a": [pending]}, {"a.0": np.ones(3)}).ok


@pytest.mark.parametrize("bad", [-1, np.nan, inf])
def test_a_tolerance_is_finite_and_not_negative(bad):
    for name in ("rtol", "atol"):
        with pytest.raises(ValueError, match="at least 0"):
            fa.compare({}, {}, **{name: bad})


def test_the_plain_values_of_trees_are_compared_with_the_same_tolerance():
    a = {"gains": [1.0, 2.0], "run": {"name": "a", "best": float("nan")}, "old": None}
    b = {"gains": [1.0, 2.5], "run": {"name": "b", "best": float("nan")}}
    found = fa.compare(a, b)
    assert not found.ok and dict(found.values) == {
        "gains": "2.0 against 2.5 at 1; 1 of 2 items differ",
        "run.name": "'a' against 'b'",
        "old": "None against nothing",
    }
    assert "run.name" in repr(found) and pickle.loads(pickle.dumps(found)) == found
    assert fa.compare({"gains": a["gains"]}, {"gains": b["gains"]}, atol=0.5).ok
    assert not fa.compare({0: 1, "0": 2}, {0: 9, "0": 2}).ok


def test_what_load_skipped_is_never_equal_unless_select_drops_it(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(1), words=np.array(["a"]))
    with pytest.warns(UserWarning, match="words"):
        weights = fa.load(tmp_path / "a.npz")
    for derived in (pickle.loads(pickle.dumps(weights)), weights.select("*"), {"in": weights}):
        found = fa.compare(derived, derived)
        assert not found.ok and found.skipped[0][0].endswith("words")
    assert fa.compare(weights.select("w"), {"w": np.ones(1)}).ok


def test_plain_values_that_select_drops_are_not_compared():
    a, b = (fa.WeightMap.from_nested({"net": {"w": np.ones(1)}, "step": i}) for i in (1, 2))
    assert fa.compare(a.select("net.*"), b.select("net.*")).ok
    assert not fa.compare(a.select("net.*", "step"), b.select("net.*", "step")).ok
