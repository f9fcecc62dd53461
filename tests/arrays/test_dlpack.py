import gc
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import float_array as fa
from tests.frameworks.tensors import DTYPES, address, holds, random_bits, tensor_of
from tests.support import file_tensor, random_view, run_python, same_bits

VALUES = np.arange(240, dtype=np.float32).reshape(4, 6, 10)


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def test_all_bfloat16_patterns_pass_through_torch_us_jax_and_back():
    patterns = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    ours = fa.asarray(tensor_of(patterns))
    same_bits(ours, patterns)
    for in_jax in (jax.dlpack.from_dlpack(ours), fa.to_jax(ours)):
        same_bits(in_jax, patterns)
        for back in (fa.asarray(in_jax), fa.asarray(OnlyDLPack(in_jax))):
            holds(torch.from_dlpack(back), patterns)
            holds(fa.to_torch(back), patterns)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_shared_both_ways_with_its_bits(dtype):
    values = random_bits(dtype)
    tensor = torch.from_dlpack(fa.asarray(values), copy=False)
    holds(tensor, values)
    back = fa.asarray(OnlyDLPack(tensor))
    same_bits(back, values)
    assert address(tensor) == address(back) == address(values) and not back.frozen
    with jax.enable_x64(True):
        same_bits(jax.dlpack.from_dlpack(back), values)


@pytest.mark.parametrize("dtype", ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"])
def test_the_float8_types_that_only_jax_has_are_named_rightly(dtype):
    values = random_bits(dtype)
    in_jax = jax.dlpack.from_dlpack(fa.asarray(values))
    same_bits(in_jax, values)
    same_bits(fa.asarray(OnlyDLPack(in_jax)), values)


def test_no_stride_or_alignment_troubles_a_consumer(tmp_path):
    rng = np.random.default_rng(0)
    record = np.zeros(VALUES.shape, [("gap", "f4"), ("z", "c8")])
    record["z"] = VALUES
    broadcast = np.broadcast_to(VALUES[0, 0], VALUES.shape)
    starts = [(fa.asarray(values), values) for values in (VALUES, record["z"], broadcast)]
    starts.append((file_tensor(tmp_path / "x.safetensors", VALUES, misalign=1), VALUES))
    for x, values in starts * 40:
        for _ in range(rng.integers(4)):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
        holds(torch.from_dlpack(x), values)
        same_bits(np.from_dlpack(x), values)
        same_bits(jax.dlpack.from_dlpack(x), values)


def test_jax_shares_frozen_memory_through_the_unversioned_capsule():
    x = fa.FloatBuffer(np.ones((64, 64), np.float32))
    assert jax.dlpack.from_dlpack(x).unsafe_buffer_pointer() == address(x)


def test_an_array_with_gaps_is_shared_with_torch_and_copied_for_a_newer_jax():
    x = fa.FloatBuffer(VALUES)[:, ::2]
    assert torch.from_dlpack(x, copy=False).data_ptr() == address(x)
    as_jax_asks = x.__dlpack__(stream=None, max_version=(1, 0))
    assert torch.from_dlpack(as_jax_asks).is_contiguous()


def test_the_copy_keyword_is_obeyed():
    x = fa.FloatBuffer(VALUES)
    alias, copy = np.from_dlpack(x[:, ::2], copy=False), np.from_dlpack(x, copy=True)
    assert address(alias) == address(x) and not alias.flags.writeable
    assert not np.shares_memory(copy, x.data())
    with pytest.raises(BufferError, match="negative stride"):
        np.from_dlpack(x[::-1], copy=False)


def test_what_dlpack_cannot_do_is_a_buffer_error():
    with pytest.raises(BufferError, match="int4"):
        fa.FloatBuffer([1], dtype="int4").__dlpack__()
    with pytest.raises(BufferError, match="to_torch"):
        fa.FloatScalar().__dlpack__(dl_device=(2, 0))


def test_the_owner_lives_as_long_as_the_consumer_or_the_unused_capsule():
    for export in (
        lambda x: torch.from_dlpack(x, copy=False),
        lambda x: x.__dlpack__(max_version=(1, 0)),
        lambda x: fa.asarray(OnlyDLPack(x)),
    ):
        owner = np.ones(8, ml_dtypes.bfloat16)
        alive, exported = weakref.ref(owner), export(fa.asarray(owner))
        del owner
        gc.collect()
        assert alive() is not None
        del exported
        assert alive() is None


@pytest.mark.slow
def test_torch_writing_through_an_alias_neither_crashes_nor_changes_a_file(tmp_path):
    file_tensor(tmp_path / "x.safetensors", VALUES)
    np.save(tmp_path / "x.npy", VALUES)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run_python(
        """
        import mmap, pyarrow, torch
        from float_array.system.shm import linux as memory

        with open("x.npy") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        loaded = fa.load("x.safetensors")["x"]
        assert torch.from_dlpack(loaded, copy=False).data_ptr() == loaded.data().ctypes.data
        visible = [loaded, bytes(64), mapped, np.load("x.npy", mmap_mode="r")[1:]]
        start = np.frombuffer(mapped, np.uint8).ctypes.data
        hidden = [
            pyarrow.memory_map("x.npy").read_buffer(),
            fa.ExternalFloatArray.from_address(start, 8, owner=object()),
        ]
        for x in visible + (hidden if memory._can_probe_pages() else []):
            assert torch.from_dlpack(fa.asarray(x)).fill_(7).mean() == 7
        memory._can_probe_pages = lambda: False
        for x in visible:
            assert torch.from_dlpack(fa.asarray(x)).fill_(8).mean() == 8
        """,
        cwd=tmp_path,
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_producer_from_before_the_keywords_is_taken():
    class Old:
        def __dlpack__(self, stream=None):
            return VALUES.__dlpack__()

    assert address(fa.asarray(Old())) == address(VALUES)


def test_a_producer_that_cannot_be_read_is_refused_by_name():
    other = OnlyDLPack(VALUES)
    other.__dlpack__ = lambda **_: "no capsule"
    with pytest.raises(fa.DTypeError, match=r'"x": OnlyDLPack cannot be taken.*capsule'):
        fa.WeightMap({"x": other})
    other.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(fa.DTypeError, match="device of DLPack type 8"):
        fa.asarray(other)
