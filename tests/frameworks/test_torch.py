import os
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import float_array as fa
from tests.frameworks.tensors import DTYPES, address, holds, random_bits
from tests.support import file_tensor, random_view, run_python, same_bits, same_weights

VALUES = np.arange(240, dtype=np.float32).reshape(4, 6, 10)

KINDS = {
    "borrowed": lambda _: fa.asarray(VALUES.copy()),
    "bytes": lambda _: fa.ExternalFloatArray(VALUES.tobytes(), shape=VALUES.shape),
    "owned": lambda _: fa.FloatBuffer(VALUES),
    "tensor": lambda _: fa.asarray(torch.tensor(VALUES)),
    "pending": lambda _: fa.submit(np.copy, VALUES, returns=VALUES),
    "shared memory": lambda _: fa.to_shared_memory(VALUES),
    "file": lambda path: file_tensor(path, VALUES),
    "misaligned file": lambda path: file_tensor(path, VALUES, misalign=1),
    "unmapped file": lambda path: file_tensor(path, VALUES, mmap=False),
    "computed": lambda _: fa.blockwise(np.negative, -VALUES),
    "chunks": lambda _: fa.from_chunks(VALUES.__getitem__, VALUES.shape, max_chunk_size=7),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.safetensors"


def tied_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_to_any_view_reaches_neither_the_array_nor_another_result(kind, path):
    rng, start = np.random.default_rng(0), KINDS[kind](path)
    for _ in range(40):
        x, values = start, VALUES
        for _ in range(rng.integers(4)):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
        tensor, other = fa.to_torch(x), fa.to_torch(x)
        holds(tensor, values)
        tensor.add_(1)
        holds(tensor, values + 1)
        holds(other, values)
        holds(fa.to_torch(x, out=tensor), values)
    same_bits(start, VALUES)
    if path.exists():
        same_bits(fa.load(path)["x"], VALUES)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits(dtype, path):
    values = random_bits(dtype)
    holds(fa.to_torch(values), values)
    holds(fa.to_torch(values.T, copy=False), values.T)
    if dtype != "complex128":
        fa.save({"x": values}, path)
        holds(fa.to_torch(fa.load(path))["x"], values)


def test_views_that_overlap_in_one_file_do_not_share_writes(path):
    x = file_tensor(path, VALUES)
    views = [
        lambda x: x,
        lambda x: x.T,
        *(lambda x, i=i: x.reshape(6, 40)[:, i] for i in range(30)),
    ]
    tensors = fa.to_torch([view(x) for view in views])
    for i, tensor in enumerate(tensors):
        tensor.add_(i)
    for i, (tensor, view) in enumerate(zip(tensors, views, strict=True)):
        holds(tensor, view(VALUES) + i)


@pytest.mark.slow
def test_a_mapped_checkpoint_costs_no_memory_and_a_streamed_one_only_its_own(path):
    fa.save({f"w{i}": np.ones((1024, 4096), np.float32) for i in range(8)}, path)
    run_python(
        """
        import torch
        fa.to_torch(np.ones(1 << 21))
        before = peak_mib()
        tensors = fa.to_torch(fa.load(sys.argv[1]))
        tensors["w3"][0, 0] = 5
        assert peak_mib() - before < 16, peak_mib() - before
        halves = fa.load(sys.argv[1]).map(lambda _, x: fa.blockwise(np.float16, x))
        tensors = fa.to_torch(halves)
        assert peak_mib() - before < 64 + 32, peak_mib() - before
        """,
        path,
    )


def test_tensors_outlive_the_map_and_a_new_save_of_its_file(path):
    tensor = fa.to_torch(file_tensor(path, VALUES))
    fa.save({"x": VALUES + 1}, path)
    holds(tensor, VALUES)


def test_a_file_that_was_truncated_is_an_error_and_not_a_crash(path):
    x = file_tensor(path, np.ones(9000, np.float32))
    x.data()
    os.truncate(path, 100)
    with pytest.raises(fa.FormatError, match="truncated"):
        fa.to_torch(x)


@pytest.mark.slow
def test_a_module_takes_a_loaded_checkpoint_by_assignment_and_trains_on_it(path):
    model = tied_model()
    fa.save(model.state_dict(), path)
    before = path.read_bytes()
    with torch.device("meta"):
        fresh = tied_model()
        tensors = fa.to_torch(fa.load(path))
    assert type(tensors) is dict
    fresh.load_state_dict(tensors, assign=True)
    same_weights(fa.WeightMap(fresh.state_dict()), fa.WeightMap(model.state_dict()))
    fresh(torch.arange(5)).square().sum().backward()
    torch.optim.SGD(fresh.parameters(), lr=1).step()
    assert not torch.equal(fresh[0].weight, model[0].weight)
    assert path.read_bytes() == before


def test_tied_weights_stay_tied(path):
    weights = fa.WeightMap(tied_model().state_dict())
    loaded = file_tensor(path, VALUES)
    for given in (weights, weights.snapshot(), {"0.weight": loaded, "2.weight": loaded}):
        for copy in (True, False):
            tensors = fa.to_torch(given, copy=copy)
            assert tensors["0.weight"] is tensors["2.weight"]


def test_a_tree_keeps_its_containers_and_its_plain_values():
    Pair = namedtuple("Pair", "left right")
    state = tied_model().state_dict()
    tree = {"state": state, 3: [Pair(VALUES, None), (0.9, "a")], "map": fa.WeightMap({"a.b": 1.0})}
    result = fa.to_torch(tree)
    assert result["state"]._metadata == state._metadata
    assert result[3][0].right is None and result[3][1] == (0.9, "a")
    holds(result[3][0].left, VALUES)
    holds(result["map"]["a.b"], np.float32(1))
    holds(fa.to_torch(2.0), np.float32(2))
    tree[3].append(tree)
    with pytest.raises(fa.ShapeError, match="contain itself"):
        fa.to_torch(tree)


def test_what_cannot_be_converted_is_named():
    with pytest.raises(fa.DTypeError, match=r'"a.0": torch has no dtype like int4'):
        fa.to_torch({"a": [fa.FloatBuffer([1], dtype="int4")]})
    with pytest.raises(fa.DTypeError, match=r"Sequential is not an array.*state_dict\(\)"):
        fa.to_torch(tied_model())


def test_the_error_of_a_pending_array_reaches_the_caller_before_any_write():
    failed, writer = fa.promise(fa.Spec(2))
    writer.fail(KeyError("lost"))
    out = [torch.zeros(2), torch.zeros(2)]
    for options in ({}, {"out": out}):
        with pytest.raises(KeyError, match="lost"):
            fa.to_torch([np.ones(2, np.float32), failed], **options)
    assert not out[0].any()


def test_other_devices_are_reached_through_torch():
    assert fa.to_torch({"x": VALUES}, device="meta")["x"].is_meta


@pytest.mark.parametrize("kind", ["borrowed", "owned", "tensor", "pending", "file"])
def test_without_a_copy_the_tensor_is_the_arrays_own_memory(kind, path):
    x = KINDS[kind](path)[1:, ::2]
    tensor = fa.to_torch(x, copy=False)
    assert address(tensor) == address(x)
    del x
    holds(tensor, VALUES[1:, ::2])


def test_where_zero_copy_is_impossible_it_raises_and_says_why(path, tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    for x, reason in [
        (fa.asarray(VALUES)[::-1], "negative stride"),
        (fa.asarray(VALUES).T.reshape(-1), "copied for each read"),
        (file_tensor(path, VALUES, misalign=1), "misaligned"),
        (fa.blockwise(np.negative, VALUES), "computed"),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), "read-only"),
        (np.zeros(9, np.float32)[1:].view(np.complex64), "not aligned"),
    ]:
        with pytest.raises(fa.ShapeError, match=f'"x": .*{reason}.*copy=False'):
            fa.to_torch({"x": x}, copy=False)
        holds(fa.to_torch(x), x)


def test_out_fills_a_modules_own_tensors_even_if_a_tied_name_is_missing(path):
    source, model = tied_model().bfloat16(), tied_model().bfloat16()
    fa.save(source.state_dict(), path)
    for weights in (fa.load(path), fa.load(path).select("[01].*")):
        nn.init.zeros_(model[0].weight)
        state = model.state_dict(keep_vars=True)
        assert fa.to_torch(weights, out=state) is state
        same_weights(fa.WeightMap(model.state_dict()), fa.WeightMap(source.state_dict()))


def test_out_lists_every_mismatch_and_writes_nothing():
    out = {name: torch.zeros(2) for name in ("good", "shape", "dtype", "absent")}
    ones = np.ones(2, np.float32)
    given = {"good": ones, "shape": ones[:1], "dtype": np.ones(2), "extra": ones}
    with pytest.raises(fa.ShapeError, match=r"(?s)absent.*extra.*\(1,\).*float64"):
        fa.to_torch(given, out=out)
    assert not any(tensor.any() for tensor in out.values())


def test_out_refuses_what_it_cannot_fill():
    ones, first = np.ones(2, np.float32), torch.zeros(2)
    for target, message in [
        (torch.zeros(2, device="meta"), "meta"),
        (torch.zeros(1).expand(2), "overlap"),
        (torch._neg_view(torch.zeros(2)), "negated"),
        (np.zeros(2, np.float32), "not ndarray"),
        (first, "tied there, but their new values differ"),
    ]:
        with pytest.raises(fa.FloatArrayError, match=f'"b".*{message}'):
            fa.to_torch({"a": ones, "b": ones + 1}, out={"a": first, "b": target})
    assert not first.any()
    with pytest.raises(ValueError, match="Omit device="):
        fa.to_torch(ones, out=first, device="cpu")


def test_out_may_be_the_very_memory_that_is_read():
    a, b = torch.zeros(3), torch.ones(3)
    fa.to_torch({"a": b, "b": a.numpy()}, out={"a": a, "b": b})
    assert (a.sum(), b.sum()) == (3, 0)
    square = torch.arange(1500.0 * 1500).reshape(1500, 1500)
    expected = square.T.clone()
    assert torch.equal(fa.to_torch(fa.asarray(square).T, out=square), expected)


def test_autograd_notices_that_out_was_written():
    layer = nn.Linear(2, 2)
    loss = layer(torch.ones(1, 2, requires_grad=True)).sum()
    fa.to_torch(nn.Linear(2, 2).state_dict(), out=layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
