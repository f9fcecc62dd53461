import pickle

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.arrays.base import source_of
from float_array.sources.scan import read_all
from float_array.workers.lazy_pickle import LazyPickle
from tests.support import same_bits, same_weights, write_safetensors

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def packed_file(path, content=b"\x12\x34"):
    """A checkpoint whose tensor "p" is four float4 values in two bytes."""
    return write_safetensors(
        path, {"p": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}, content
    )


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_every_float_goes_to_every_other(source, target):
    values = np.random.default_rng(0).standard_normal((50, 100), np.float32).astype(source)
    values[0, :2] = [np.nan, -0.0]
    result = fa.cast({"x": values, "s": values[1, 1], "e": values[:0]}, target)
    expected = values.astype(np.float32).astype(target)
    same_weights(result, {"x": expected, "s": expected[1, 1], "e": expected[:0]})


def test_only_floating_tensors_change(tmp_path):
    others = {"i": np.arange(3), "b": np.array([True]), "c": np.ones(2, np.complex64)}
    weights = fa.load(packed_file(tmp_path / "p.safetensors"))
    weights.update(others, x=np.ones(2, np.float32))
    weights.metadata["note"] = "kept"
    result = fa.cast(weights, "bfloat16")
    same_weights(result.select(*others), others)
    assert (result["x"].dtype, result["p"].dtype) == (ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn)
    assert list(result) == list(weights) and result.metadata == {"note": "kept"}


def test_it_never_waits_and_takes_a_snapshot():
    live = {"x": np.ones(2, np.float32), "same": np.ones(2, np.float16), "step": np.array(1)}
    pending, writer = fa.promise(fa.Spec((2,)))
    result = fa.cast({**live, "later": pending}, "float16")
    for values in live.values():
        values[...] = 5
    writer.buffer[...] = 1
    writer.finish()
    assert all((values == 1).all() for values in result.data().values())


def test_tied_weights_stay_tied_and_a_tree_stays_a_tree():
    shared = np.ones(3, np.float32)
    result = fa.cast({"model": {"a": shared, "b": shared}, "lr": 0.1}, "float16").materialize()
    assert np.shares_memory(result["model.a"].data(), result["model.b"].data())
    assert result.to_nested()["lr"] == 0.1


@pytest.mark.parametrize(
    ("dtype", "fits", "lost"),
    [
        ("float16", 65519, 65520),
        ("float16", -np.inf, -1e30),
        ("bfloat16", 3.39e38, float(np.finfo(np.float32).min)),
        ("float32", 3.4e38, 1e39),
        ("float8_e5m2", np.inf, 61440),
        ("float8_e4m3fn", 464, 465),  # it has no infinity, and would give NaN
        ("float8_e4m3fn", np.nan, -np.inf),
        ("float8_e4m3fnuz", -247, -248),
        ("float4_e2m1fn", 6.9, 7.1),  # it has no NaN either, and would give 6
        ("float4_e2m1fn", -6, np.nan),
        ("float8_e8m0fnu", 2, -2),
    ],
)
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.filterwarnings("error")
def test_a_value_that_the_new_type_cannot_hold_is_reported(dtype, fits, lost, source):
    values = np.ones(5000, np.float64 if dtype == "float32" else source)
    values[7] = fits
    same_bits(fa.cast({"w": values}, dtype)["w"], values.astype(dtype))
    values[-1] = lost
    with pytest.raises(OverflowError, match=f'"w" holds .* overflows {dtype},') as caught:
        fa.cast({"w": values}, dtype)["w"].data()
    assert isinstance(caught.value, fa.FloatArrayError)


def test_an_overflow_stops_a_save_and_leaves_the_old_checkpoint(tmp_path):
    old = {"w": np.float32([1, 1e6])}
    fa.save(old, tmp_path)
    with pytest.raises(OverflowError, match='"w" holds 1000000'):
        fa.save(fa.cast(fa.load(tmp_path), "float16"), tmp_path)
    same_weights(fa.load(tmp_path), old)


def test_the_lazy_cast_and_its_error_survive_plain_pickle():
    weights = {"fine": np.float32([1, 2]), "big": np.float32([1e6])}
    lazy = fa.cast(fa.average([weights, weights]), "float16")
    fine, big = pickle.loads(pickle.dumps(LazyPickle(list(map(source_of, lazy.values()))))).open()
    same_bits(read_all(fine), np.float16([1, 2]))
    with pytest.raises(OverflowError) as caught:
        read_all(big)
    assert '"big"' in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize("dtype", ["int8", "complex64", "float17", None])
def test_the_target_must_be_a_floating_type(dtype):
    with pytest.raises(fa.DTypeError, match=str(dtype)):
        fa.cast({}, dtype)
