import asyncio
import copy
import math
import pickle
import threading

import numpy as np
import pytest

import float_array as fa
from tests.support import same_bits, same_weights


@pytest.fixture
def weights():
    arrays = {"b.weight": np.ones((2, 3), np.float32), "b.bias": [1.0, 2.0], "a.steps": 7}
    return fa.WeightMap(arrays, {"note": "x"})


def test_it_is_a_dict_of_float_arrays_in_insertion_order(weights):
    weights["c"] = np.zeros(1, np.int8)
    del weights["b.bias"]
    assert list(weights) == ["b.weight", "a.steps", "c"]
    assert all(isinstance(array, fa.BaseFloatArray) for array in weights.values())
    assert weights.nbytes == 24 + 8 + 1 and weights.data()["a.steps"] == 7
    assert weights == weights and weights != copy.copy(weights) and {weights: 1}[weights]


def test_a_bad_entry_is_named():
    with pytest.raises(fa.DTypeError, match='"label"'):
        fa.WeightMap({"label": "text"})
    for nested in ({"a": {"b": 1.0}}, {0: 1.0}):
        with pytest.raises(fa.DTypeError, match="from_nested"):
            fa.WeightMap(nested)


def test_select_rename_and_map_give_new_maps_with_the_metadata(weights):
    assert list(weights.select("*.bias", "a.*")) == ["b.bias", "a.steps"]
    assert list(fa.WeightMap({"x[0]": 1}).select("x[0]")) == ["x[0]"]
    assert list(weights.rename({"b.bias": "c"})) == ["b.weight", "c", "a.steps"]
    assert weights.rename(str.upper)["B.BIAS"] is weights["b.bias"]
    turned = weights.map(lambda name, array: array.T)
    assert turned["b.weight"].shape == (3, 2) and turned.metadata == {"note": "x"}
    with pytest.raises(fa.ShapeError, match=r'"b\.weight" and "b\.bias"'):
        weights.rename(lambda name: name[0])


def test_update_checked_lists_every_mismatch_and_changes_nothing(weights):
    before = dict(weights)
    with pytest.raises(fa.ShapeError) as caught:
        weights.update_checked({"b.weight": np.ones((3, 2)), "b.bias": [5.0, 6.0], "new": 1})
    for part in ('missing: "a.steps"', 'unexpected: "new"', "(3, 2), not (2, 3)", "float64"):
        assert part in str(caught.value)
    with pytest.raises(fa.DTypeError):
        weights.update_checked({"a.steps": 1.0}, strict=False)
    assert all(weights[name] is before[name] for name in before)
    weights.update_checked({"b.bias": [5.0, 6.0], "new": 1}, strict=False)
    assert list(weights) == list(before) and weights["b.bias"][0].item() == 5


def test_it_waits_for_all_arrays_and_yields_each_as_it_completes():
    pairs = {name: fa.promise(fa.Spec(1)) for name in "abc"}
    weights = fa.WeightMap({name: x for name, (x, _) in pairs.items()} | {"ready": 1.0})
    order = weights.as_completed()
    assert next(order)[0] == "ready"
    for name in "cab":
        assert not weights.done()
        with pytest.raises(TimeoutError):
            weights.wait(0)
        fa.submit(pairs[name][1].finish)
        assert next(order)[0] == name
    assert not list(order) and weights.wait() is weights

    async def main():
        return await asyncio.gather(weights, weights.materialize())

    assert asyncio.run(main())[0] is weights


def test_polling_a_pending_map_leaks_no_callbacks():
    pairs = [fa.promise(fa.Spec(1)) for _ in range(2)]
    weights = fa.WeightMap({str(i): x for i, (x, _) in enumerate(pairs)})
    for _ in range(3):
        with pytest.raises(TimeoutError):
            weights.wait(0)
    assert not any(x._fa_source.pending._callbacks for x in weights.values())
    for _, writer in pairs:
        writer.finish()


def test_a_failure_ends_the_wait_without_the_other_arrays():
    (a, _writer), (b, failing) = fa.promise(fa.Spec(1)), fa.promise(fa.Spec(1))
    fa.submit(failing.fail, KeyError("b"))
    with pytest.raises(KeyError):
        fa.WeightMap({"a": a, "b": b}).wait()


def test_a_snapshot_ignores_later_writes_and_keeps_tied_weights_tied():
    live, frozen = np.zeros(4), fa.FloatBuffer([1.0])
    taken = fa.WeightMap({"in": live, "out": live[:], "frozen": frozen}).snapshot()
    live += 1
    same_bits(taken["in"], np.zeros(4))
    assert np.shares_memory(taken["in"].data(), taken["out"].data())
    assert np.shares_memory(taken["frozen"].data(), frozen.data())


def test_it_pickles_with_its_order_and_metadata(weights):
    back = pickle.loads(pickle.dumps(weights, 5))
    same_weights(back, weights)
    assert list(back) == list(weights) and back.metadata == weights.metadata


def test_its_repr_is_a_table(weights):
    assert repr(weights).splitlines() == [
        "WeightMap: 3 arrays, 9 values, 40 B",
        "name      shape   dtype    size  state",
        "b.weight  (2, 3)  float32  24 B  ready",
        "b.bias    (2,)    float32   8 B  ready",
        "a.steps   ()      int64     8 B  ready",
    ]
    long = repr(fa.WeightMap({f"w{i}": i for i in range(5000)}))
    assert "4,960 more" in long and "w4999" in long and len(long.splitlines()) < 50


def test_names_are_escaped_in_text_and_in_html():
    weights = fa.WeightMap({"<script>\x1b[2J\n\u202e": 1.0})
    assert r"<script>\x1b[2J\n\u202e" in repr(weights)
    assert "<script>" not in weights._repr_html_() and "&lt;script&gt;" in weights._repr_html_()


def test_a_nested_tree_comes_back_exactly():
    w = fa.FloatBuffer([1.0])
    plain = {"lr": 1e-3, "betas": (0.9, 0.999), "best": math.inf, "on": True, "none": None, "e": {}}
    tree = {"model": {"a.b": w}, "state": {0: {"m": w}, "1": [w, ("x", w)]}, "groups": [plain]}
    weights = fa.WeightMap.from_nested(tree)
    assert list(weights) == ["model.a.b", "state.0.m", "state.1.0", "state.1.1.1"]
    assert repr(weights.to_nested()) == repr(tree)
    assert fa.WeightMap.from_nested(weights.to_nested()).metadata == weights.metadata


def test_to_nested_follows_changes_to_the_map():
    weights = fa.WeightMap.from_nested(
        {"model": {"w": np.ones(1)}, "opt": {"m": np.ones(1)}, "n": 3}
    )
    changed = weights.select("model.*")
    changed["model.extra"] = 1.0
    tree = changed.to_nested()
    assert list(tree) == ["model", "n"] and list(tree["model"]) == ["w", "extra"]
    assert list(fa.WeightMap({"a.b": 1, "a.c": 2}).to_nested()["a"]) == ["b", "c"]


def test_a_tree_with_conflicting_names_or_a_cycle_is_refused():
    with pytest.raises(fa.ShapeError, match=r'"a\.b"'):
        fa.WeightMap.from_nested({"a.b": np.ones(1), "a": {"b": np.ones(1)}})
    with pytest.raises(fa.ShapeError, match=r'"a\.b"'):
        fa.WeightMap({"a": 1, "a.b": 2}).to_nested()
    endless = []
    endless.append(endless)
    with pytest.raises(fa.ShapeError, match="deep"):
        fa.WeightMap.from_nested(endless)


def test_cancel_cancels_every_pending_array_and_leaves_the_ready_ones():
    (a, first), (b, second) = fa.promise(fa.Spec((2,))), fa.promise(fa.Spec((2,)))
    weights = fa.WeightMap({"a": a, "b": b[:1], "ready": np.ones(2)})
    assert not weights.select("ready").cancel()
    assert weights.cancel() and first.cancelled and second.cancelled
    assert weights["ready"].data().all()


def test_cancel_is_false_while_a_producer_is_running():
    started, release = threading.Event(), threading.Event()
    running = fa.submit(
        lambda: started.set() or (release.wait() and np.ones(2)), returns=np.ones(2)
    )
    queued = running + 1
    started.wait()
    assert not fa.WeightMap({"running": running, "queued": queued}).cancel()
    release.set()
    assert running.data().all() and queued.future.cancelled()


def test_the_timeout_of_data_covers_pending_and_lazy_arrays():
    pending, writer = fa.promise(fa.Spec((2,)))
    release = threading.Event()
    lazy = fa.blockwise(lambda x: release.wait() and x, fa.FloatBuffer(np.ones(2)), dtype="f8")
    weights = fa.WeightMap({"pending": pending, "lazy": lazy})
    with pytest.raises(TimeoutError):
        weights.data(timeout=0)
    writer.finish()
    with pytest.raises(TimeoutError) as caught:
        weights.data(timeout=0.01)
    assert "lazy" in str(caught.value.__notes__)
    release.set()
    assert weights.data(timeout=60)["lazy"].all()
