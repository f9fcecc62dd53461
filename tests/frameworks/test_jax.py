from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import float_array as fa
from float_array.kernels.memory import copy_of
from tests.frameworks.tensors import DTYPES, address, random_bits
from tests.support import file_tensor, run_python, same_bits

VALUES = np.arange(4096, dtype=np.float32).reshape(64, 64)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_it_shares_owned_memory_and_mapped_files(tmp_path):
    fa.save({"a": VALUES, "b": random_bits("bfloat16", (64, 64))}, tmp_path)
    weights = fa.load(tmp_path)
    weights["owned"] = fa.FloatBuffer(VALUES)
    for name, x in fa.to_jax(weights).items():
        assert x.unsafe_buffer_pointer() == address(weights[name])
        same_bits(x, weights[name])


def test_it_copies_memory_that_can_change():
    owner = copy_of(VALUES)  # aligned, so JAX would share it
    x = fa.to_jax(owner)
    owner[...] = 0
    same_bits(x, VALUES)


def test_donating_the_result_does_not_reach_our_memory():
    ours = fa.FloatBuffer(VALUES)
    same_bits(jax.jit(lambda x: x + 1, donate_argnums=0)(fa.to_jax(ours)), VALUES + 1)
    same_bits(ours, VALUES)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits_and_its_width(dtype):
    values = random_bits(dtype)
    x = fa.to_jax(values)
    same_bits(x, values)
    same_bits(fa.asarray(x), values)


def test_it_takes_any_layout_and_any_kind_of_array(tmp_path):
    stored = file_tensor(tmp_path / "x.safetensors", VALUES, misalign=1)
    for x in (fa.FloatBuffer(VALUES), stored, fa.submit(np.copy, VALUES, returns=VALUES)):
        for key in (..., np.s_[::-1, 1::3], np.s_[:0], np.s_[2, 3]):
            same_bits(fa.to_jax(x[key].T), VALUES[key].T)


def test_a_dtype_that_jax_lacks_is_refused_by_name():
    with pytest.raises(fa.DTypeError, match='"x": JAX has no dtype'):
        fa.to_jax({"x": np.ones(2, np.longdouble)})


def test_a_flax_style_tree_goes_through_a_file_and_back(tmp_path):
    dense = {"kernel": jnp.asarray(VALUES, jnp.bfloat16), "bias": jnp.zeros(64)}
    tree = {"params": {"Dense_0": dense, "layers": [dense]}, "step": 7, "opt": ((), {})}
    weights = fa.WeightMap.from_nested(tree)
    assert "params.Dense_0.kernel" in weights
    fa.save(weights, tmp_path)
    back = fa.to_jax(fa.load(tmp_path).to_nested())
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert isinstance(back["params"]["Dense_0"]["bias"], jax.Array) and type(back["step"]) is int
    jax.tree.map(same_bits, back, tree)


def test_named_tuples_stay_and_jaxs_own_arrays_pass_through():
    State = namedtuple("State", "key mean")
    state = State(jax.random.key(0), VALUES)
    result = fa.to_jax(state)
    assert result.key is state.key and isinstance(result.mean, jax.Array)


@pytest.mark.slow
def test_sharded_arrays_are_built_from_one_read_of_each_part(tmp_path):
    code = """
        import jax, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
        values, asked = np.arange(48).reshape(8, 6), []

        class Watched:
            shape, dtype = values.shape, values.dtype

            def __getitem__(self, region):
                asked.append(values[region].shape)
                return values[region]

        rows, blocks, all_over = (NamedSharding(mesh, P(*axes)) for axes in ("x", "xy", ""))
        lazy = fa.chunked(Watched())
        asked.clear()
        x = fa.to_jax(lazy, sharding=rows)
        assert (x.sharding, x.dtype, asked) == (rows, np.int64, [(4, 6)] * 2)
        assert (np.asarray(x) == values).all()

        fa.save({"w": values, "n": np.float32(2)}, sys.argv[1])
        w, n = map(fa.load(sys.argv[1]).get, "wn")
        tree = {"a": w, "b": w, "c": [w, n, "text"], "own": jax.numpy.ones((2, 2)), "d": w}
        chosen = {"a": rows, "b": blocks, "c.0": rows, "c.1": all_over, "own": blocks, "d": None}
        specs = {}
        out = fa.to_jax(tree, sharding=lambda name, x: specs.setdefault(name, x) and chosen[name])
        assert specs["a"] == fa.Spec((8, 6), "int64") and specs.keys() == chosen.keys()
        assert out["a"] is out["c"][0] and out["c"][1:] == [2, "text"]
        assert out["b"].sharding == out["own"].sharding == blocks and len(out["d"].devices()) == 1
        assert all((np.asarray(out[name]) == values).all() for name in "abd")

        for odd in (np.ones(3), np.ones(())):
            with pytest.raises(fa.ShapeError, match='"odd": Shape .* does not fit'):
                fa.to_jax({"odd": odd}, sharding=rows)
        with pytest.raises(fa.DTypeError, match="jax.sharding.Sharding"):
            fa.to_jax(values, sharding=P("x"))
    """
    run_python(code, tmp_path)
