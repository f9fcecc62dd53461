"""A gradient that cannot be computed is an error, and is never silently zero."""

import gc
import weakref

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.platforms import optional

torch = optional("torch")

NON_DIFFERENTIABLE = {
    "blockwise": lambda v: fa.blockwise(np.negative, v),
    "chunked": fa.chunked,
    "persist": lambda v: (fa.chunked(np.ones(3, "f")) * v).persist(),
    "concatenate": lambda v: fa.stack([v, v])[0],
    "materialize": lambda v: v.materialize(),
    "submit": lambda v: fa.submit(lambda w: {"x": w["x"]}, {"x": v}, returns={"x": v})["x"],
    "to_shared_memory": fa.to_shared_memory,
    "DeferredFloatArray": fa.DeferredFloatArray,
    "FloatBuffer": fa.FloatBuffer,
    "grad": lambda v: ops.grad(v * v, v),
}


@pytest.fixture
def v():
    return ops.variable(np.ones(3, np.float32))


@pytest.mark.parametrize("name", NON_DIFFERENTIABLE)
def test_a_call_with_no_rule_is_named_where_a_gradient_would_pass_it(name, v):
    y = NON_DIFFERENTIABLE[name](v * 2)
    for output in (
        y,
        y[1:].sum(),
        y * v,
        y + NON_DIFFERENTIABLE[name](v),
        fa.blockwise(np.exp, y) + 1,
    ):
        with pytest.raises(NotImplementedError, match=f"through {name}\\(\\)"):
            ops.grad(output, v)


@pytest.mark.parametrize("name", NON_DIFFERENTIABLE)
def test_its_result_is_a_constant_for_everything_else(name, v):
    y, other = NON_DIFFERENTIABLE[name](v), ops.variable(np.ones(3, np.float32))
    assert not y.requires_grad and not (y + 1)[0].requires_grad
    assert np.array_equal(ops.grad(y * other, other), np.asarray(y))
    assert np.array_equal(ops.grad(ops.stop_gradient(y) * v, v), y)


@pytest.mark.parametrize("call", [lambda w: fa.cast(w, "float64"), lambda w: fa.average([w, w])])
def test_a_cast_or_an_average_of_variables_gives_no_zero_gradient(call, v):
    with pytest.raises(NotImplementedError):
        ops.grad(call({"w": v})["w"], v)


def test_a_running_mean_of_variables_keeps_none_of_them():
    mean, calls = fa.FloatBuffer([0.0]), []
    for step in range(50):
        v = ops.variable([float(step)])
        calls.append(weakref.ref(v._fa_node.call))
        mean = (0.9 * mean + 0.1 * v).materialize()
    gc.collect()
    assert sum(call() is not None for call in calls) == 1 == len(mean._fa_node.upstream)


def test_an_op_refuses_a_torch_tensor_whose_gradient_it_would_drop():
    parameter, x = torch.nn.Parameter(torch.ones(2)), fa.FloatBuffer([1, 2])
    for call in (lambda: parameter - x, lambda: x @ parameter, lambda: ops.exp(parameter)):
        with pytest.raises(fa.DTypeError, match="detach"):
            call()
    assert (x == parameter).data().tolist() == [True, False]
    with torch.no_grad():
        assert (x * parameter).data().tolist() == [1, 2]
