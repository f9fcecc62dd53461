"""How arrays behave among NumPy's functions and Python's containers."""

import asyncio
from collections import deque

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.ops.feeding import pending
from tests.support import same_bits

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_ufuncs_and_shape_queries_do_not_block():
    x, feed = pending(VALUES)
    results = [np.sin(x), np.matmul(VALUES.T, x), VALUES * x, np.float32(2) - x]
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, 1)) == ((2, 3), 2, 6, np.float32)
    assert not any(result.done() for result in results)
    feed()


def test_every_other_numpy_call_gives_numpys_own_result():
    for fn in (
        np.sum,
        np.sort,
        np.transpose,
        np.add.reduce,
        np.linalg.norm,
        lambda x: np.mean(a=x, axis=0, dtype=np.float64),
        lambda x: np.concatenate([x, x]),
        lambda x: np.stack(deque([x, x])),
        lambda x: np.where(x > 1, x, 0),
        lambda x: np.add(x, 1, dtype=np.float64),
        lambda x: np.add(x, 1, where=x > 2, out=np.zeros((2, 3))),
        lambda x: np.multiply.outer(x, x),
        lambda x: np.vecdot(x, x),
    ):
        result, expected = fn(fa.FloatBuffer(VALUES)), fn(VALUES)
        assert type(result) is type(expected)
        same_bits(result, expected)


def test_augmented_assignment_rebinds_a_float_array_and_updates_an_ndarray():
    x = before = fa.FloatBuffer(VALUES)
    x += 1
    same_bits(before, VALUES)
    total = target = np.zeros((2, 3), np.float32)
    total += x
    assert total is target
    same_bits(total, VALUES + 1)


def test_our_array_as_a_target_raises():
    x = fa.FloatBuffer(VALUES)
    for write in (lambda: np.add(VALUES, 1, out=x), lambda: np.add.at(x, [0], 1)):
        with pytest.raises(fa.DTypeError, match="read-only"):
            write()
    for write in (lambda: np.copyto(x, 1), lambda: np.sum(np.ones((2, 2, 3)), 0, out=x)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    same_bits(x, VALUES)


def test_an_implicit_conversion_raises_where_it_would_drop_a_gradient():
    x = ops.variable(VALUES)[:1] * 2
    target = np.zeros((1, 3))
    for convert in (np.asarray, np.from_dlpack, np.sum, np.add.reduce, target.__iadd__):
        with pytest.raises(fa.DTypeError, match="stop_gradient"):
            convert(x)
    same_bits(x.data(), VALUES[:1] * 2)
    same_bits(np.asarray(ops.stop_gradient(x)), VALUES[:1] * 2)
    assert float(x.sum()) == 6 and np.asarray(x > 1).sum() == 2


def test_arrays_are_found_in_containers_by_identity_and_differ_from_what_is_no_array():
    (a, feed), b = pending(VALUES), fa.FloatBuffer(VALUES)
    assert {a: 1, b: 2}[b] == 2 and len({a, b, a}) == 2
    assert a in [None, "a", ["b"], {}, a] and a not in [None, object()]
    assert (a == None) is False and (a != "a") is True  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        a + None

    async def main():
        return await asyncio.gather(a, b, a)

    feed()
    assert [id(x) for x in asyncio.run(main())] == [id(a), id(b), id(a)]
    assert 5 in b and 6 not in b and None not in b and 0 not in b[:0]


def test_a_type_that_opts_out_of_ufuncs_has_its_reflected_operator_called():
    class Unit:
        __array_ufunc__ = None

        def __array__(self):
            return np.ones(3)

        def __rmul__(self, other):
            return "unit"

    assert fa.FloatBuffer(VALUES) * Unit() == "unit"
