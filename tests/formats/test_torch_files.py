import argparse
import collections
import io
import json
import os
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import float_array as fa
from tests.checkpoints.samples import (
    bytes_read,
    loads_as,
    peak_of_converting,
    random_bits,
    survives_replacement,
)
from tests.support import same_bits, same_weights

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


class Tagged(torch.Tensor):
    pass


class Settings(dict):
    pass


@pytest.fixture(params=["zip", "legacy"])
def saved(request, tmp_path):
    def save(tree, name="misnamed.npz", **options):
        zipped = request.param == "zip"
        torch.save(tree, tmp_path / name, _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / name

    return save


def as_torch(values):
    raw = torch.from_numpy(values.reshape(-1).view(np.uint8).copy())
    return raw.view(getattr(torch, values.dtype.name)).reshape(values.shape)


def as_numpy(tensors):
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def test_every_dtype_loads_bit_for_bit(saved):
    weights = {dtype: random_bits(dtype, (3, 5)) for dtype in DTYPES.split()}
    tensors = {name: as_torch(values)[1:, 1:].T for name, values in weights.items()}
    loads_as(saved(tensors), {name: values[1:, 1:].T for name, values in weights.items()})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_the_dtypes_that_numpy_lacks_keep_their_bits(saved, tmp_path):
    bits = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    pairs = bits.clone().view(torch.float4_e2m1fn_x2)
    weights = fa.load(saved({"f4": pairs, "raw": bits.clone().view(torch.bits16)}))
    same_bits(weights["raw"], bits.numpy().view(np.uint16))
    fa.save(weights, tmp_path / "a.safetensors")
    again = safetensors.torch.load_file(tmp_path / "a.safetensors")["f4"]
    assert again.dtype == pairs.dtype and torch.equal(again.view(torch.uint8), bits)
    if hasattr(ml_dtypes, "complex32"):
        halves = fa.load(saved(bits.view(torch.complex32)))["arr_0"].data()
        same_bits(halves, bits.numpy().view(ml_dtypes.complex32))


def test_any_strides_over_a_shared_storage_load_as_torch_loads_them(saved):
    rng, storage = np.random.default_rng(0), torch.arange(3_000_000, dtype=torch.int32)
    x = storage[:120].reshape(4, 5, 6)
    tensors = {"t": x.permute(2, 0, 1), "row": x[2], "column": x[:, 1:2, 3], "0d": x[1, 2, 3]}
    tensors |= {"wide": x[0, 0].expand(3, 1, 6), "windows": x.flatten().unfold(0, 7, 2)}
    tensors |= {"none": x[:, :0], "gaps": storage.reshape(1000, -1)[::2, 5:400].T}
    for i in range(40):
        shape = rng.integers(1, 6, rng.integers(5)).tolist()
        strides = rng.choice([0, 1, 2, 5, 30, 5000, 150_000], len(shape)).tolist()
        tensors[str(i)] = storage.as_strided(shape, strides, int(rng.integers(99)))
    path = saved(tensors)
    loads_as(path, as_numpy(torch.load(path)))


def test_negation_and_conjugation_flags_are_applied(saved):
    z = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])
    tensors = {"z": z, "conj": z.conj().T, "both": z.conj()._neg_view()}
    tensors |= {"neg": z.clone().conj().imag, "0d": torch.tensor(2)._neg_view()}
    assert tensors["neg"].is_neg()
    loads_as(saved(tensors), as_numpy(tensors))


def test_tied_weights_stay_tied_and_parameters_and_subclasses_are_tensors(saved):
    x = torch.arange(6.0).reshape(2, 3)
    marked = torch.nn.Parameter(x)
    marked.note = "has state"
    tensors = {"a": x, "b": x.detach(), "p": torch.nn.Parameter(x), "m": marked}
    tensors |= {"sub": x.as_subclass(Tagged), "t": x.T, "t2": x.T, "row": x[0], "copy": x.clone()}
    weights = fa.load(saved(tensors))
    same_weights(weights, as_numpy(tensors))
    for each in (weights, weights.materialize().wait()):
        identities = [array._fa_source.identity() for array in each.values()]
        assert [identities.index(one) for one in identities] == [0, 0, 0, 0, 0, 5, 5, 7, 8]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_training_checkpoint_has_dotted_names_and_keeps_its_plain_values(saved, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.ones(4, 3)).sum().backward()
    optimizer.step()
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    tree |= {"schedule": schedule.state_dict(), "more": [None, "é", 1 << 100, (), torch.Size([2])]}
    tree |= {"settings": Settings(a=1), "lists": collections.defaultdict(list, b=[2.5])}
    weights = fa.load(saved(tree, pickle_protocol=protocol))
    assert {"model.0.weight", "optimizer.state.0.exp_avg"} < weights.keys()

    def check(ours, theirs):
        if isinstance(theirs, torch.Tensor):
            same_bits(ours, theirs.numpy())
        elif isinstance(theirs, dict):
            check(list(ours.items()), list(theirs.items()))
        elif isinstance(theirs, list | tuple):
            assert isinstance(ours, list) == isinstance(theirs, list)
            for pair in zip(ours, theirs, strict=True):
                check(*pair)
        else:
            assert (type(ours), ours) == (type(theirs), theirs)

    check(weights.to_nested(), tree)
    assert not fa.load(saved(model.state_dict())).metadata


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_and_scalars_inside_the_pickle_load(saved, protocol):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    weights = {"c": cube, "f": cube.T, "k": cube.transpose(1, 0, 2), "none": cube[:0]}
    weights |= {"bf": cube.astype(ml_dtypes.bfloat16), "best": np.float64(0.9), "flag": np.True_}
    path = saved(weights | {"big": cube.astype(">f4")}, pickle_protocol=protocol)
    loads_as(path, {name: np.asarray(x) for name, x in (weights | {"big": cube}).items()})
    tied = fa.load(saved({"a": cube, "b": cube}, pickle_protocol=protocol))
    assert tied["a"]._fa_source.identity() == tied["b"]._fa_source.identity()


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage|[sS]parse)")
def test_other_objects_are_skipped_by_name_and_their_code_never_runs(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    tree = {"trap": Trap(), "args": argparse.FileType(), "in": [range(1), 2]}
    tree |= {"q": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint32)}
    tree |= {"sparse": torch.eye(2).to_sparse(), "meta": torch.ones(1, device="meta")}
    tree |= {"net": torch.nn.Linear(1, 1), "words": np.array(["a"]), "w": torch.arange(3)}
    tree["self"] = tree
    path = saved(tree)
    with pytest.warns(UserWarning, match="skipped") as caught:
        weights = fa.load(path)
    (warning,) = caught
    for part in ('"trap" (posix.mkdir)', '"args" (argparse.FileType)', '"in.0" ('):
        assert part in str(warning.message)
    for name in ("q", "sparse", "meta", "net", "words", "self"):
        assert f'"{name}" (' in str(warning.message)
    assert warning.filename == __file__ and not (tmp_path / "ran").exists()
    assert list(weights.to_nested()) == ["in", "w"] and weights.to_nested()["in"] == [None, 2]
    same_bits(weights["w"], np.arange(3))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_settings_and_bytes_load_in_the_same_form_as_in_a_saved_tree(saved, protocol):
    tree = {"args": argparse.Namespace(out=Path("runs/a"), w=torch.ones(2)), "ids": {10, 9, "a"}}
    tree |= {"types": [torch.bfloat16, np.dtype("f2"), torch.device("cuda", 1), frozenset([1])]}
    tree |= {"raw": [b"", b"\xff\0", bytearray(b"ab")], "last": collections.deque([1.5], 3)}
    weights = fa.load(saved(tree, pickle_protocol=protocol))
    assert list(weights) == ["args.w"]
    assert weights.metadata == fa.WeightMap.from_nested(tree).metadata


def test_a_tensor_loads_under_any_key(saved):
    keys = [np.int64(3), (0, ("a", np.int8(1))), b"k", 1 << 70, torch.float16]
    weights = fa.load(saved({key: torch.ones(1) for key in keys}))
    assert list(weights.to_nested()) == [*keys[:-1], "torch.float16"]
    with pytest.warns(UserWarning, match="only its key"):
        by_tensor = fa.load(saved({torch.ones(2): {"m": torch.arange(2)}}))
    same_bits(by_tensor["<key 0>.m"], np.arange(2))


def test_tensor_attributes_of_a_tensor_or_dict_are_reported_as_skipped(saved):
    weight, settings = torch.nn.Parameter(torch.ones(1)), Settings(a=1)
    weight.scale = settings.extra = torch.ones(1)
    with pytest.warns(UserWarning, match=r'"w\.scale" .*"s\.extra" '):
        fa.load(saved({"w": weight, "s": settings}))


def test_a_file_in_pickle_protocol_1_loads(saved):
    loads_as(saved({"w": torch.arange(3)}, pickle_protocol=1), {"w": np.arange(3)})


@pytest.mark.parametrize("through", ["numpy", "cpu_tensor"])
def test_a_device_tensor_saved_in_a_wider_dtype_loads_in_its_own_dtype(saved, through):
    class Remote:
        def __reduce__(self):
            wide = torch.tensor([1.5, -3.0])
            rebuild = getattr(torch._utils, f"_rebuild_device_tensor_from_{through}")
            return rebuild, (wide.numpy() if through == "numpy" else wide, torch.bfloat16, "cpu", 0)

    same_bits(fa.load(saved(Remote()))["arr_0"], np.array([1.5, -3], ml_dtypes.bfloat16))


def test_a_second_checkpoint_in_the_file_is_refused_or_reported(saved):
    content = (path := saved({"a": torch.ones(1)})).read_bytes()
    path.write_bytes(content * 2)
    with (
        pytest.raises(fa.FormatError, match="several archives")
        if content.startswith(b"PK")
        else pytest.warns(UserWarning, match="another checkpoint")
    ):
        fa.load(path)


def test_data_added_to_a_zip_file_is_reported(tmp_path):
    torch.save({"a": torch.ones(1)}, path := tmp_path / "a.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b/data.pkl", "")
    torch.save({"b": 1}, more := io.BytesIO(), _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes() + more.getvalue())
    with pytest.warns(UserWarning, match=rf'"b/data\.pkl", {more.tell()} bytes after its end'):
        fa.load(path)


def test_a_changed_name_in_the_pickle_fails_its_checksum(tmp_path):
    torch.save({f"name{i}": torch.ones(9000) for i in range(99)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"name77", b"mane77"))
    with pytest.raises(fa.FormatError, match="fails its checksum"):
        fa.load(path)


def test_a_whole_module_is_refused_with_advice(saved):
    with pytest.raises(fa.FormatError, match=r"linear\.Linear.*state_dict\(\)"):
        fa.load(saved(torch.nn.Linear(1, 1)))


def test_names_that_would_collide_are_refused(saved):
    with pytest.raises(fa.FormatError, match=r'are named "a\.b"'):
        fa.load(saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}))


def test_load_reads_no_values_and_keeps_its_version(saved):
    tensors = {"a": torch.rand(1 << 20), "b": torch.rand(2, 3).T}
    fa.load(path := saved(tensors))
    before = bytes_read()
    fa.load(path, mmap=False)
    assert bytes_read() - before < 200_000
    survives_replacement(path, as_numpy(tensors))


def test_a_file_that_is_truncated_anywhere_is_refused(saved):
    content = (path := saved({"a": torch.ones(9), "b": torch.ones(9)})).read_bytes()
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        with pytest.raises(fa.FormatError):
            fa.load(path)


def test_a_folder_of_shards_loads_through_its_index(saved, tmp_path):
    tensors = {"h.10": torch.rand(2), "h.2": torch.rand(3)}
    shard_of = {n: f"pytorch_model-0000{i + 1}-of-00002.bin" for i, n in enumerate(tensors)}
    for name, shard in shard_of.items():
        saved({name: tensors[name]}, shard)
    saved(argparse.Namespace(), "training_args.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    loads_as(tmp_path, as_numpy(tensors))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_from_a_big_endian_machine_or_zipped_again_loads(method, tmp_path, monkeypatch):
    weights = {dtype: random_bits(dtype, (2, 3)) for dtype in ("bfloat16", "complex64", "int8")}
    widths = {"bfloat16": "u2", "complex64": "u4", "int8": "u1"}
    stored = {n: as_torch(x.view(widths[n]).byteswap().view(n)).T for n, x in weights.items()}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save(stored, tmp_path / "a")
    with (
        zipfile.ZipFile(tmp_path / "a") as old,
        zipfile.ZipFile(tmp_path / "b", "w", method) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    expected = {name: values.T for name, values in weights.items()}
    loads_as(tmp_path / "b", expected)
    same_bits(torch.load(tmp_path / "b")["complex64"].numpy(), expected["complex64"])


@pytest.mark.slow
def test_huge_tensors_stream_in_bounded_memory_without_torch(tmp_path):
    x = torch.arange(1 << 25, dtype=torch.int32).reshape(-1, 4096)  # 128 MiB
    tensors = {"neg": x[:5000]._neg_view(), "gaps": x[:, 100:1000], "column": x[:, 7]}
    torch.save(tensors, source := tmp_path / "a.pt")
    out = tmp_path / "b.safetensors"
    assert peak_of_converting(source, out) < 40
    same_weights(fa.load(out), as_numpy(tensors))
    source.unlink()
    out.unlink()
