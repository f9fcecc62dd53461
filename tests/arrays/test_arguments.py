"""A call takes a snapshot of its arguments, and accepts each usual way to write them."""

import operator

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.arrays.test_conformance import Subclass
from tests.ops.feeding import pending
from tests.platforms import optional
from tests.support import same_bits

torch = optional("torch")

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
VIEWS = [
    lambda x, i: x[i:],
    lambda x, i: x[..., ::i],
    lambda x, i: x[0, : i + 1, i],
    lambda x, i: x.reshape(i, -1),
    lambda x, i: x.reshape([-1, i]),
    lambda x, i: x.transpose(i, 0, 2),
    lambda x, i: x.transpose(np.array([2, i, 0])),
]


@pytest.mark.parametrize("wrap", [fa.chunked, fa.DeferredFloatArray, Subclass, ops.variable])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_takes_a_snapshot_of_its_index_arguments(wrap, view):
    x, i = wrap(VALUES), np.array(1)
    taken = view(x, i)
    i += 1
    same_bits(taken, view(VALUES, 1))
    if x.requires_grad:
        assert view(ops.grad(taken, x).data(), 1).all()


def test_an_op_takes_a_snapshot_of_its_attributes():
    scale = ops.Op("scale", lambda x, by: x * by[0] * by[1], lambda x, by: x)
    (x, feed), by = pending(VALUES), [np.full(4, 2, np.float32), 3]
    y = scale(x, by=by)
    by[0] += 1
    by[1] = 0
    feed()
    same_bits(y, VALUES * 6)


def test_submit_copies_a_subclass_of_ndarray_and_keeps_its_class():
    (gate, feed), x = pending(VALUES), np.ma.masked_less(np.arange(4.0), 2)
    total = fa.submit(lambda _, x: x.sum(), gate, [x][0])
    x += 1
    feed()
    assert total.result() == 5


def test_nothing_is_set_on_a_subclass_and_its_own_names_are_left_alone():
    x = Subclass(VALUES)
    vars(x).update(dict.fromkeys(["_source", "_node", "_view", "_state", "_read"], "its own"))
    before = dict(vars(x))
    same_bits(ops.add(x.T, fa.chunked(x).T, allow_inplace=True), 2 * VALUES.T)
    assert fa.digest({"x": x}) == fa.digest({"x": VALUES}) and "Subclass" in repr(x)
    assert vars(x).keys() == before.keys() and all(vars(x)[k] is before[k] for k in before)


def test_only_one_integer_is_an_index():
    numbers = fa.asarray(np.array([3, 1]))
    assert "abcd"[numbers[0]] == "d" and fa.asarray(VALUES)[numbers[1]].shape == (3, 4)
    for other in (numbers, numbers[:1], fa.FloatScalar(1), fa.asarray(True)):
        with pytest.raises(TypeError, match="one integer"):
            operator.index(other)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", "BF16", "torch.bfloat16"]),
        ("float16", ["fp16", "F16", "half"]),
        ("float32", ["fp32", "f32", "f4", "torch.float"]),
        ("float8_e4m3fn", ["fp8_e4m3", "F8_E4M3"]),
    ],
)
def test_a_dtype_has_its_usual_spellings_everywhere(name, spellings):
    for spelling in spellings:
        made = [
            fa.Spec(1, spelling),
            fa.FloatBuffer([1], dtype=spelling),
            fa.FloatBuffer([1]).astype(spelling),
            fa.blockwise(abs, VALUES, dtype=spelling),
            fa.average([{"x": VALUES}], dtype=spelling)["x"],
        ]
        assert {x.dtype.name for x in made} == {name}
    with pytest.raises(fa.DTypeError, match="e5m2"):
        fa.Spec(1, "fp8")


@pytest.mark.parametrize(
    "reduce",
    [
        *(np.sum, np.mean, np.nansum, np.var, np.std, np.average, np.cumsum, np.linalg.norm),
        np.add.reduce,
        lambda x: np.dot(x, x),
        lambda x: np.einsum("i,i", x, x),
        lambda x: np.sum(x.reshape(-1, 2), axis=0),
    ],
)
def test_numpy_accumulates_bfloat16_in_float32_and_rounds_once(reduce):
    values = np.random.default_rng(0).random(5000).astype(ml_dtypes.bfloat16)
    expected = reduce(values.astype(np.float32)).astype(values.dtype)
    same_bits(reduce(fa.asarray(values)), expected)
    assert np.sum(fa.asarray(values), dtype=np.float32).dtype == np.float32


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_a_torch_dtype_means_the_dtype_of_the_same_name(name):
    assert fa.FloatBuffer([1], dtype=getattr(torch, name)).dtype.name == name
