import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.ops.vjp_rules import RULES
from tests.ops.feeding import address, pending
from tests.platforms import optional
from tests.support import random_view, same_bits

torch = optional("torch")

TORCH_NAMES = {"power": "pow", "mod": "remainder", "fabs": "abs", "rint": "round"}
TORCH_NAMES |= {"radians": "deg2rad", "degrees": "rad2deg", "conjugate": "conj"}
IN_TORCH = {
    "cbrt": lambda x: x ** (1 / 3),
    "floor_divide": lambda x, y: torch.floor(x / y),
    "astype": lambda x: x.to(torch.float64),
    "where": lambda c, x, y: torch.where(c != 0, x, y),
}
IN_FA = {
    "round": lambda x: x.round(),
    "astype": lambda x: x.astype("float64"),
    "where": ops.where,
}
POSITIVE = {"power", "float_power", "sqrt", "cbrt", "log", "log2", "log10", "arccosh"}


def check(fa_fn, torch_fn, *values):
    """Check the gradients of `fa_fn`, on pending inputs, against torch and finite differences."""
    rng = np.random.default_rng(0)
    arrays, feeds = zip(*map(pending, values), strict=True)
    variables = [ops.variable(x) for x in arrays]
    output = fa_fn(*variables)
    seed = np.asarray(rng.normal(size=output.shape))
    found = ops.grad(output, variables, seed)
    for feed in feeds:
        feed()
    tensors = [torch.tensor(x, requires_grad=True) for x in values]
    expected = torch.autograd.grad(
        torch_fn(*tensors), tensors, torch.tensor(seed), materialize_grads=True
    )
    for i, x in enumerate(values):
        assert (found[i].shape, found[i].dtype) == (x.shape, x.dtype)
        np.testing.assert_allclose(found[i].data(), expected[i].numpy(), rtol=1e-9, atol=1e-12)
        step = rng.normal(size=x.shape) * 1e-7
        up, down = (
            fa_fn(*map(fa.asarray, [*values[:i], np.asarray(x + s), *values[i + 1 :]])).data()
            for s in (step, -step)
        )
        change, predicted = ((up - down) * seed).sum() / 2, (found[i].data() * step).sum()
        assert change == pytest.approx(predicted, rel=1e-4, abs=1e-12)


def normal(*shapes):
    rng = np.random.default_rng(len(shapes))
    return [np.asarray(rng.normal(size=shape)) for shape in shapes]


@pytest.mark.parametrize("name", RULES)
def test_each_elementwise_rule_holds_with_and_without_broadcasting(name):
    fa_fn = IN_FA.get(name) or getattr(np, name)
    torch_fn = IN_TORCH.get(name) or getattr(torch, TORCH_NAMES.get(name, name))
    for shapes in ([(2, 3)] * 3, [(4, 1, 3), (2, 1), (3,)], [(), (), ()], [(), (2,), (1, 1)]):
        values = [np.tanh(x) * 0.9 for x in normal(*shapes[: len(RULES[name])])]
        check(fa_fn, torch_fn, *[np.asarray(abs(x) + 1 if name in POSITIVE else x) for x in values])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_each_reductions_rule_holds(name, axis, keep):
    torch_fn = getattr(torch, name.replace("max", "amax"))
    dims = (0, 1, 2) if axis is None else axis
    check(
        lambda x: getattr(x, name)(axis, keep),
        lambda x: torch_fn(x, dims, keep),
        *normal((2, 3, 4)),
    )


@pytest.mark.parametrize("left", [(3,), (2, 3), (4, 2, 3), (5, 1, 2, 3), (0, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 2), (4, 3, 2), (1, 3, 1)])
def test_the_rule_of_matmul_holds(left, right):
    check(ops.matmul, torch.matmul, *normal(left, right))
    order = tuple(range(len(right)))[::-1]
    check(lambda a, b: a @ b.T, lambda a, b: a @ b.permute(order), *normal(left, right[::-1]))


def test_gradients_pass_through_any_views():
    rng = np.random.default_rng(5)
    for _ in range(60):
        views, positions = [], np.arange(60).reshape(3, 4, 5)
        for _ in range(rng.integers(1, 4)):
            views.append(random_view(rng, positions.shape))
            positions = views[-1](positions)

        def fa_fn(x, views=views):
            for view in views:
                x = view(x)
            return fa.SharedFloatArray(x)

        index = torch.tensor(positions.copy())
        check(fa_fn, lambda x, index=index: torch.take(x, index), *normal((3, 4, 5)))
    check(lambda x: x.transpose(-1, 0, 1)[1], lambda x: x.permute(2, 0, 1)[1], *normal((2, 3, 4)))


def test_ties_and_edges_follow_torch():
    x, y = np.array([0.0, 0, 2, 2, -1]), np.array([0.0, 2, 0, 2, 3])
    for fa_fn, torch_fn in [
        (ops.maximum, torch.maximum),
        (ops.power, torch.pow),
        (lambda x, y: x.max() + abs(y), lambda x, y: x.amax() + y.abs()),
    ]:
        variables = [ops.variable(v) for v in (x, y)]
        tensors = [torch.tensor(v, requires_grad=True) for v in (x, y)]
        expected = torch.autograd.grad(torch_fn(*tensors).sum(), tensors)
        for found, wanted in zip(ops.grad(fa_fn(*variables), variables), expected, strict=True):
            np.testing.assert_allclose(found.data(), wanted.numpy())
    v = ops.variable(x)
    assert ops.grad(ops.maximum(v, 1), v, np.full(5, np.inf)).data()[0] == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_gradient_has_the_dtype_of_its_input(dtype):
    v = ops.variable(fa.FloatBuffer(np.ones(1 << 17), dtype=dtype))
    for output in (v.mean() * 1024, (v * np.float64(2)).sum() / 256, ops.maximum(v, 0) / 128):
        same_bits(ops.grad(output, v), np.full(v.shape, 1 / 128, v.dtype))


def test_gradients_come_in_the_form_of_the_inputs_and_an_unused_one_is_zero():
    a, b = ops.variable([1.0, 2.0]), ops.variable(np.ones((2, 2)))
    middle = a * 3
    output = (middle * middle + ops.stop_gradient(b)).sum()
    expected = np.float32([36, 72])
    same_bits(ops.grad(output, a), expected)
    for form in (list, tuple):
        found = ops.grad(output, form([a, b, middle]))
        assert type(found) is form and not any(x.requires_grad for x in found)
        for x, wanted in zip(found, [expected, np.zeros((2, 2)), expected / 3], strict=True):
            same_bits(x, wanted)
    for form in (dict, fa.WeightMap):
        found = ops.grad(output, form({"a": a}))
        assert type(found) is form
        same_bits(found["a"], expected)
    assert ops.grad(output, []) == []
    same_bits(ops.grad(fa.FloatScalar(), a), np.zeros(2, np.float32))


def test_the_seed_is_not_copied_and_each_gradient_is_a_separate_array():
    a, b, seed = ops.variable([1.0]), ops.variable([2.0]), fa.FloatBuffer([5.0])
    first, second = ops.grad(a + b, [a, b], seed)
    assert address(first) == address(seed)
    ops.negative(first, allow_inplace=True)
    assert second.item() == seed.item() == 5


def test_the_gradient_of_a_transposed_weight_has_the_weights_memory_order():
    w = ops.variable(np.ones((3, 4)))
    for output in (np.ones((2, 4)) @ w.T, np.ones((2, 3)) @ w):
        assert ops.grad(output, w).data().flags.c_contiguous


def test_bad_requests_are_refused():
    v = ops.variable([1.0, 2.0])
    with pytest.raises(fa.DTypeError, match=r'"w".*ops.variable'):
        ops.grad(v, {"w": fa.FloatBuffer([1])})
    with pytest.raises(fa.ShapeError, match=r"seed.*\(3,\).*\(2,\)"):
        ops.grad(v, v, np.ones(3))
    with pytest.raises(fa.DTypeError, match="int64"):
        ops.variable([1, 2])
    with pytest.raises(NotImplementedError, match="complex"):
        ops.grad(abs(v * 1j), v)
    for backward, words in [(lambda *_: [], "0 gradients"), (lambda *_: [np.ones(3)], r"\(3,\)")]:
        with pytest.raises(fa.ShapeError, match=f"of odd gave.*{words}"):
            ops.grad(ops.Op("odd", np.copy, lambda x: x, backward)(v), v)


def test_an_op_with_no_rule_names_itself_if_the_gradient_must_pass_it():
    a, b = ops.variable([1.0]), ops.variable([1.0])
    output = ops.Op("opaque", np.copy, lambda x: x)(a) + b
    with pytest.raises(NotImplementedError, match=r"opaque\(\)"):
        ops.grad(output, a)
    with pytest.raises(fa.FloatArrayError, match=r"spacing\(\)"):
        ops.grad(np.spacing(a), a)
    assert ops.grad(output, b).item() == 1


def test_a_users_rule_is_told_what_is_needed_and_gets_zeros_for_an_unused_result():
    told = []

    def backward(grads, inputs, outputs, needs, scale):
        told.append(needs)
        (g, h), (x, y) = grads, inputs
        return (g * y + h) * scale if needs[0] else None, g * x * scale if needs[1] else None

    op = ops.Op(
        "pair", lambda x, y, scale: (x * y * scale, x * scale), lambda x, y, scale: (x, x), backward
    )
    a, b = ops.variable([2.0]), ops.variable([3.0])
    product, scaled = op(a, b, scale=10)
    assert ops.grad(product, a).item() == 30
    assert [g.item() for g in ops.grad(product + scaled, [a, b])] == [40, 20]
    assert told == [(True, False), (True, True)]


@pytest.mark.slow
def test_a_graph_20000_deep_needs_no_recursion():
    x = start = ops.variable(np.ones(1))
    for i in range(20_000):
        x = +x if i % 10 else (x + start).T
    assert ops.grad(x, start).item() == 2_001
    del x


def test_threads_can_compute_gradients_concurrently():
    shared = ops.variable(np.arange(3.0))

    def work(k):
        total = shared * 0
        for _ in range(100):
            total = total + shared * shared * k
        return ops.grad(total, shared)

    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(work, range(8))):
            same_bits(found, np.arange(3.0) * 200 * k)


KEEPERS = {
    "no gradient": lambda x: x * x,
    "a rule that reads nothing": lambda x: (ops.variable([1.0]) + x).sum(),
    "snapshot": lambda x: (ops.variable([1.0]) * x).snapshot(),
    "materialized": lambda x: (ops.variable([1.0]) * x).materialize().wait(),
    "copy": lambda x: copy.copy(ops.variable([1.0]) * x),
    "pickle": lambda x: pickle.loads(pickle.dumps(ops.variable([1.0]) * x)),
    "gradient": lambda x: ops.grad((v := ops.variable([1.0])) * x, v),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_an_input_is_kept_only_for_a_gradient_that_reads_it(name):
    values = np.ones(3, np.float32)
    alive = weakref.ref(values)
    result = KEEPERS[name](fa.FloatBuffer.adopt(values))
    del values
    assert alive() is None and result.done()
