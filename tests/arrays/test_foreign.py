import warnings
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch import nn

import float_array as fa
from tests.frameworks.tensors import DTYPES, address, random_bits, tensor_of
from tests.support import random_view, run_python, same_bits

VALUES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_any_dtype_is_borrowed(dtype):
    values = random_bits(dtype)
    tensor = tensor_of(values)[1:, ::2].T
    x = fa.asarray(tensor)
    same_bits(x, values[1:, ::2].T)
    same_bits(x.snapshot(), values[1:, ::2].T)
    assert address(x) == address(tensor) and not x.frozen and not x.data().flags.writeable
    assert fa.Spec(tensor.shape, tensor.dtype) == fa.Spec(x.shape, dtype)


def test_a_state_dict_is_borrowed_and_its_snapshot_is_the_best_model_and_not_the_last():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    nn.init.ones_(model[0].weight)
    live = fa.WeightMap(model.state_dict(keep_vars=True))
    best = live.snapshot()
    nn.init.zeros_(model[0].weight)
    assert live["0.weight"].data().sum() == 0 and best["0.weight"].data().sum() == 9
    assert best["0.weight"] is best["2.weight"]
    assert live["1.num_batches_tracked"].dtype == np.int64


def test_views_of_a_tensor_agree_with_numpy_and_stay_borrowed():
    rng = np.random.default_rng(0)
    for _ in range(150):
        tensor = torch.tensor(VALUES)
        x, values = fa.asarray(tensor), VALUES
        for _ in range(rng.integers(1, 5)):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
        snapshot = x.snapshot()
        tensor.add_(1)
        same_bits(x, values + 1)
        same_bits(snapshot, values)


def test_a_list_of_tensors_that_numpy_refuses_keeps_their_dtype():
    for tensor in (torch.ones(2).bfloat16(), nn.Parameter(torch.ones(2))):
        same_bits(fa.asarray([[tensor], [tensor]]), np.ones((2, 1, 2), fa.asarray(tensor).dtype))


def test_a_conjugated_or_negated_view_is_resolved():
    z = torch.tensor([1 + 2j])
    assert fa.asarray(z.conj()).item() == 1 - 2j
    assert z.conj().imag.is_neg() and fa.asarray(z.conj().imag).item() == -2


def test_a_misaligned_tensor_is_copied():
    tensor = torch.frombuffer(bytearray(b"\0" + VALUES.tobytes()), dtype=torch.float32, offset=1)
    assert fa.asarray(tensor).data().flags.aligned
    same_bits(fa.asarray(tensor), VALUES.ravel())


def test_a_borrowed_tensor_is_followed_when_torch_moves_its_storage():
    tensor = torch.zeros(1 << 16)
    view = fa.asarray(tensor)[5:]
    view.data()
    tensor.share_memory_().add_(1)
    assert view.data().min() == 1


def test_a_storage_can_be_resized_until_an_ndarray_of_it_is_out():
    tensor = torch.ones(4)
    x = fa.asarray(tensor)
    x.snapshot()
    tensor.resize_(4000)
    values = x.data()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(8000)
    assert values.sum() == 4


def test_a_tensor_whose_storage_was_freed_is_refused_and_not_read():
    tensor = torch.ones(4)
    x = fa.asarray(tensor)
    tensor.untyped_storage().resize_(0)
    for use in (x.data, x.snapshot, lambda: fa.asarray(tensor), lambda: fa.to_torch(x, copy=False)):
        with pytest.raises(fa.DTypeError, match="storage was freed"):
            use()
    with pytest.raises(fa.DTypeError, match="placeholder"):
        torch.vmap(fa.asarray)(torch.ones(2, 2))


def deleted():
    x = jnp.ones(3)
    x.delete()
    return x


REFUSED = {
    "sparse_coo": lambda: torch.eye(2).to_sparse(),
    "sparse_csr": lambda: torch.eye(2).to_sparse_csr(),
    "meta": lambda: torch.ones(2, device="meta"),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "MaskedTensor": lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([False])),
    "uninitialized": nn.UninitializedParameter,
    "complex32": lambda: torch.zeros(2, dtype=torch.complex32),
    "key_data": lambda: jax.random.key(0),
    "deleted": deleted,
    "masked array": lambda: np.ma.masked_array([1.0], [True]),
    "masked SimpleNamespace": lambda: SimpleNamespace(
        __array_interface__={**VALUES.__array_interface__, "mask": VALUES > 3}
    ),
    "object": lambda: np.array([None]),
    "sparse csr_array": lambda: scipy.sparse.csr_array(np.eye(2)),
    "nulls": lambda: pa.array([1.0, None]),
    "has nulls": lambda: pa.array([[1.0, None]], pa.list_(pa.float32(), 2)),
    "string": lambda: pa.array(["a"]),
    "list<item": lambda: pa.array([[1], [2, 3]]),
    "Table": lambda: pa.table({"a": [1]}),
    "SparseCOOTensor": lambda: pa.SparseCOOTensor.from_dense_numpy(np.eye(2)),
    "set is not an array": set,
}


@pytest.mark.slow
@pytest.mark.parametrize("word", REFUSED)
def test_an_unsupported_value_is_rejected_by_name(word):
    with warnings.catch_warnings(action="ignore"):
        value = REFUSED[word]()
    with pytest.raises(fa.DTypeError, match=f'^"layer.weight": .*{word}'):
        fa.WeightMap({"layer.weight": value})


def test_a_jax_tracer_is_refused():
    with pytest.raises(fa.DTypeError, match="tracer"):
        jax.jit(fa.asarray)(1.0)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


donate = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spoil", [donate, lambda x: x.delete()], ids=["donated", "deleted"])
def test_a_jax_array_is_shared_and_outlives_its_donation(on_the_cpu, dtype, spoil):
    theirs = jnp.ones(1 << 16, dtype).block_until_ready()
    x = fa.asarray(theirs)
    assert x.frozen and address(x) == theirs.unsafe_buffer_pointer()
    jax.block_until_ready([spoil(theirs), [jnp.zeros(1 << 16, dtype) for _ in range(4)]])
    same_bits(x, np.ones(1 << 16, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("donated", [False, True])
def test_a_jax_array_that_is_still_being_computed_is_pending(on_the_cpu, donated):
    square = jnp.eye(256)
    power = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: x @ square, square + 1))
    for doublings in range(6, 16):  # until the computation outlasts our calls
        theirs = power(1 << doublings)
        x = fa.asarray(theirs)
        last = donate(theirs) if donated else theirs
        if not x.done() and not last.is_ready() and theirs.is_deleted() == donated:
            break
    else:
        pytest.fail("asarray() waited for the values")
    assert x.frozen
    same_bits(x, np.eye(256, dtype=np.float32) + 1)
    assert donated or address(x) == theirs.unsafe_buffer_pointer()


def test_each_step_of_a_loop_that_donates_keeps_its_values(on_the_cpu):
    state, arrays = jnp.zeros(1 << 18), []
    for _ in range(100):
        arrays.append(fa.asarray(state))
        state = donate(state)
    assert [(x.data().min(), x.data().max()) for x in arrays] == [(i, i) for i in range(100)]


@pytest.mark.slow
def test_a_jax_array_on_several_devices_is_gathered():
    run_python(
        """
        import jax
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
        with jax.enable_x64(True):
            x = jax.device_put(np.arange(8), jax.NamedSharding(mesh, jax.P("rows")))
        ours = fa.asarray(x)
        x.delete()
        assert ours.data().tolist() == list(range(8)) and ours.data().dtype == np.int64
        assert "torch" not in sys.modules and "pyarrow" not in sys.modules
        """
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "int64"])
def test_an_arrow_array_is_borrowed_at_its_offset(dtype):
    values = random_bits(dtype, (9,))
    for theirs in (pa.array(values)[2:7], pa.chunked_array([values])[2:7]):
        x = fa.asarray(theirs)
        same_bits(x, values[2:7])
        assert address(x) == address(values[2:])
    same_bits(fa.asarray(pa.array(values)[:0]), values[:0])
    same_bits(fa.asarray(pa.chunked_array([], pa.from_numpy_dtype(dtype))), values[:0])


def test_arrow_memory_is_frozen_only_if_it_is_not_mutable():
    for kind, frozen in [(bytes, True), (bytearray, False)]:
        buffer = pa.py_buffer(kind(VALUES.tobytes()))
        array = pa.Array.from_buffers(pa.float32(), 24, [None, buffer])
        tensor = pa.Tensor.from_numpy(np.frombuffer(kind(VALUES.tobytes()), np.float32))
        for theirs in (buffer, array, tensor):
            same_bits(fa.asarray(theirs), VALUES.ravel())
            assert fa.asarray(theirs).frozen is frozen
        assert address(fa.asarray(buffer)) == buffer.address


def test_arrow_tensors_and_lists_of_a_fixed_size_keep_their_shape():
    lists = pa.FixedSizeListArray.from_arrays(pa.array(VALUES.ravel()), 3)
    nested = pa.FixedSizeListArray.from_arrays(lists, 2)
    cube = np.arange(120, dtype=np.float32).reshape(5, 2, 3, 4)
    rotated = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=(1, 2, 0))
    storage = pa.FixedSizeListArray.from_arrays(pa.array(cube.ravel()), 24)
    for theirs, expected in [
        (pa.Tensor.from_numpy(VALUES.T), VALUES.T),
        (nested[1:3], VALUES[1:3]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)[1:], VALUES[1:]),
        (pa.ExtensionArray.from_storage(rotated, storage), cube.transpose(0, 2, 3, 1)),
    ]:
        same_bits(fa.asarray(theirs), expected)
        assert address(fa.asarray(theirs)) == address(expected)


def test_arrow_booleans_and_columns_of_several_chunks_are_taken():
    same_bits(fa.asarray(pa.array([True, False, True])[1:]), np.array([False, True]))
    same_bits(fa.asarray(pa.chunked_array([[1, 2], [], [3]])), np.array([1, 2, 3]))


def test_the_array_interface_and_the_array_method_are_borrowed(tmp_path):
    class WithMethod:
        def __array__(self, dtype=None, copy=None):
            return VALUES

    for theirs in (SimpleNamespace(__array_interface__=VALUES.__array_interface__), WithMethod()):
        x = fa.asarray(theirs)
        assert address(x) == address(VALUES) and x.shape == VALUES.shape and not x.frozen


def test_an_array_in_a_store_is_not_read_until_it_is_asked_for(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = VALUES
        x = fa.asarray(file["x"])
        file["x"][...] = VALUES + 1
        same_bits(x, VALUES + 1)
