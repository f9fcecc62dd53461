import numpy as np
import pytest

import float_array as fa
from float_array.sources import concat
from tests.sources.recorded import counting
from tests.support import same_bits


def test_empty_and_0d_parts_join():
    parts = [counting(0, 3), counting(2, 3), counting(0, 3), counting(1, 3), counting(0, 3)]
    same_bits(fa.concatenate(parts), np.concatenate(parts))
    same_bits(fa.concatenate(parts[:1]), parts[0])
    same_bits(fa.stack([1.0, 2.0]), np.float32([1, 2]))


def test_a_join_takes_a_snapshot_and_waits_only_when_read():
    live = np.zeros(2, np.float32)
    pending, writer = fa.promise(live)
    joined = fa.stack([live, pending], axis=-1)
    live += 5
    assert not joined.done()
    writer.buffer[...] = 1
    writer.finish()
    same_bits(joined, np.float32([[0, 1], [0, 1]]))


def test_thousands_of_parts_join_at_once_or_one_by_one():
    values = counting(1500)
    same_bits(fa.stack(values), values)
    x = fa.chunked(values[:0])
    for i in range(len(values)):
        x = fa.concatenate([x, values[i : i + 1]])
    same_bits(x, values)


@pytest.mark.parametrize(
    ("join", "arrays", "axis", "error", "message"),
    [
        (fa.concatenate, [], 0, fa.ShapeError, "no arrays"),
        (fa.stack, [], 0, fa.ShapeError, "no arrays"),
        (fa.concatenate, [counting(2, 3), counting(2, 4)], 0, fa.ShapeError, r"1 has shape \(2, 4"),
        (fa.concatenate, [counting(2, 3), counting(2)], 0, fa.ShapeError, "Array 1"),
        (fa.concatenate, [counting(2)], 1, fa.ShapeError, "Axis 1"),
        (fa.concatenate, [1.0], 0, fa.ShapeError, "Axis 0"),
        (fa.concatenate, [counting(2), np.ones(2)], 0, fa.DTypeError, "float64"),
        (fa.stack, [counting(2), counting(3)], 0, fa.ShapeError, r"\(3,\)"),
        (fa.stack, [counting(2)], -3, fa.ShapeError, "Axis -3"),
    ],
)
def test_parts_that_do_not_fit_are_refused_at_the_call(join, arrays, axis, error, message):
    with pytest.raises(error, match=message):
        join(arrays, axis)


def test_a_loop_that_appends_copies_each_part_once(monkeypatch):
    copied, copy_into = [], concat.copy_into
    monkeypatch.setattr(concat, "copy_into", lambda o, x: (copied.append(x.size), copy_into(o, x)))
    x = np.zeros((0, 3), int)
    for i in range(2000):
        x = fa.concatenate([x, np.full((1, 3), i)])
    same_bits(x, np.arange(2000).repeat(3).reshape(-1, 3))
    assert sum(copied) == x.size
