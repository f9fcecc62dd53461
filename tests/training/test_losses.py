import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.training import activation, cross_entropy, squared_error
from tests.platforms import optional

torch = optional("torch")

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "labels",
    [
        rng.integers(4, size=5),
        rng.integers(4, size=(5, 3)),
        rng.dirichlet(np.ones(4), 5).astype("f4"),
        np.eye(4, dtype=int),
    ],
    ids=["numbers", "sequences", "probabilities", "one-hot"],
)
def test_cross_entropy_and_its_gradient_match_torchs_on_large_logits(labels):
    numbers = labels.shape[-1] != 4
    logits = rng.normal(1000, 50, (*labels.shape, 4) if numbers else labels.shape).astype("f4")
    ours, theirs = ops.variable(logits), torch.tensor(logits, requires_grad=True)
    target = torch.tensor(labels if numbers else labels.astype("f4"))
    expected = torch.nn.functional.cross_entropy(theirs.movedim(-1, 1), target, reduction="none")
    expected = expected.reshape(len(labels), -1).mean(1)
    expected.sum().backward()
    losses = cross_entropy(ours, labels)
    np.testing.assert_allclose(losses.data(), expected.detach(), 1e-5, 1e-5, strict=True)
    np.testing.assert_allclose(ops.grad(losses.sum(), ours).data(), theirs.grad, atol=1e-5)


def test_a_class_that_minus_infinity_rules_out_gives_no_nan():
    logits = ops.variable([[0.0, -np.inf, 0.0]])
    losses = cross_entropy(logits, [0])
    assert losses.item() == pytest.approx(np.log(2))
    assert ops.grad(losses.sum(), logits).data().tolist() == [[-0.5, 0, 0.5]]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_not_a_class_is_an_error(label):
    with pytest.raises(IndexError, match=f"label {label} .* 0 to 2"):
        cross_entropy(np.zeros((2, 3)), [0, label]).wait()


def test_labels_that_would_broadcast_or_be_rounded_are_refused():
    with pytest.raises(fa.ShapeError, match=r"\(4, 1\) and \(4,\)"):
        squared_error(np.zeros((4, 1)), np.zeros(4))
    with pytest.raises(fa.ShapeError, match=r"\(4, 3\) and \(4, 1\)"):
        cross_entropy(np.zeros((4, 3)), np.zeros((4, 1), int))
    with pytest.raises(fa.DTypeError, match="float64"):
        cross_entropy(np.zeros((4, 3)), np.zeros(4))


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_an_activation_and_its_gradient_match_torchs_at_the_edges(name):
    values = np.array([-np.inf, -200, -1, 0, 1, 200, np.inf, np.nan], "f4")
    ours, theirs = ops.variable(values), torch.tensor(values, requires_grad=True)
    y, expected = activation(name).fn({}, ours), getattr(torch, name)(theirs)
    expected.sum().backward()
    np.testing.assert_allclose(y.data(), expected.detach(), atol=1e-6, strict=True)
    np.testing.assert_allclose(ops.grad(y.sum(), ours).data(), theirs.grad, atol=1e-6)


def test_relu_stops_even_an_infinite_gradient_where_it_is_off():
    x = ops.variable([-1.0, 0.0, 4.0])
    assert ops.grad(ops.sqrt(activation("relu").fn({}, x)), x).data().tolist() == [0, 0, 0.25]
