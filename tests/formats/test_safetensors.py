import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import float_array as fa
from float_array.formats import safetensors as ours
from tests.checkpoints.samples import bytes_read, loads_as, random_bits, survives_replacement
from tests.platforms import optional, posix_only
from tests.support import same_bits, same_weights, write_safetensors

torch, safetensors_torch = optional("torch"), optional("safetensors.torch")

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


def entry(begin=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_goes_both_ways_with_the_safetensors_package(dtype, tmp_path):
    weights = {"m": random_bits(dtype, (5, 7)), "0d": random_bits(dtype, ())}
    weights |= {"empty": random_bits(dtype, (0, 3)), "odd": random_bits("uint8", (3,))}
    fa.save(weights, tmp_path / "a.safetensors", metadata={"é": "ü"})
    theirs = safetensors_torch.load_file(tmp_path / "a.safetensors")
    for name, values in weights.items():
        assert theirs[name].dtype == getattr(torch, values.dtype.name)
        assert (theirs[name].shape, raw(theirs[name])) == (values.shape, values.tobytes())
    with safetensors.safe_open(tmp_path / "a.safetensors", "pt") as file:
        safetensors_torch.save_file(theirs, tmp_path / "b.safetensors", file.metadata())
    loads_as(tmp_path / "b.safetensors", weights)
    assert fa.load(tmp_path / "b.safetensors").metadata == {"é": "ü"}


@pytest.mark.parametrize(("code", "nbytes"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6)])
def test_a_packed_dtype_lets_the_rest_load_and_is_saved_again_bit_for_bit(code, nbytes, tmp_path):
    header = {"w": entry(), "p": entry(4, 4 + nbytes, code, (2, 4))}
    path = write_safetensors(tmp_path / "a", header, b"\0\0\x80\x3f" + b"abcdef"[:nbytes])
    weights = fa.load(path)
    assert weights["w"].item() == 1
    assert (weights["p"].shape, weights["p"].nbytes) == ((2, 4), nbytes)
    assert "packed" in repr(weights)
    with pytest.raises(fa.DTypeError, match=r'"p" holds .* packed'):
        weights["p"].data()
    for again in (weights, weights.materialize(), weights.snapshot()):
        fa.save_async(again, copy := tmp_path / "b.safetensors").result()
        assert dict(safetensors.deserialize(copy.read_bytes())) == dict(
            safetensors.deserialize(path.read_bytes())
        )


@pytest.mark.parametrize("dtype", [np.complex128, ml_dtypes.float4_e2m1fn, ml_dtypes.int4])
def test_a_dtype_that_the_format_lacks_is_refused_before_anything_is_written(dtype, tmp_path):
    with pytest.raises(fa.DTypeError, match='"x" has dtype'):
        fa.save({"x": np.zeros(2, dtype)}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_load_reads_only_the_header_and_a_slice_only_its_rows(tmp_path):
    values = random_bits("float32", (1024, 1024))
    header = {"x": entry(0, values.nbytes, shape=values.shape)}
    path = write_safetensors(tmp_path / "a", header, values.tobytes(), misalign=1)
    fa.load(path)
    before = bytes_read()
    rows = fa.load(path)["x"][10:12].data()
    assert bytes_read() - before < 3 * 4096
    same_bits(rows, values[10:12])


@posix_only("reads /proc")
def test_aligned_tensors_are_mapped_and_misaligned_ones_read_once(tmp_path):
    values = random_bits("float32", (1 << 16,))
    header = {"x": entry(0, values.nbytes, shape=values.shape)}
    for misalign, mmap, mapped in [(0, True, True), (2, True, False), (0, False, False)]:
        path = write_safetensors(tmp_path / f"{misalign}{mmap}", header, values.tobytes(), misalign)
        array = fa.load(path, mmap=mmap)["x"]
        assert array.data().flags.aligned and np.shares_memory(array.data(), array.data())
        same_bits(array, values)
        with open("/proc/self/maps") as maps:
            assert (str(path) in maps.read()) == mapped


def test_every_saved_tensor_is_aligned_whatever_the_sizes(tmp_path):
    weights = {f"{d}{n}": np.ones(n, d) for d in ("i1", "f2", "f4", "f8") for n in (0, 1, 3, 64)}
    fa.save(weights, path := tmp_path / "a.safetensors")
    length = int.from_bytes(path.read_bytes()[:8], "little")
    for name, fields in json.loads(path.read_bytes()[8 : 8 + length]).items():
        assert (8 + length + fields["data_offsets"][0]) % weights[name].itemsize == 0


def test_a_loaded_map_keeps_its_version_when_the_file_is_replaced(tmp_path):
    safetensors.numpy.save_file(weights := {"a": np.arange(3.0)}, path := tmp_path / "a")
    survives_replacement(path, weights)


def test_what_the_format_allows_loads(tmp_path):
    header = {"__metadata__": None, "h.10": entry() | {"more": 1}, "h.2": entry(4, 4, shape=[0])}
    path = write_safetensors(tmp_path / "a.json", header, bytes(4), misalign=3)
    assert list(fa.load(path)) == ["h.2", "h.10"]
    assert not fa.load(write_safetensors(tmp_path / "b", {}))


@pytest.mark.parametrize("start", [b"{ \0\0", b"\x80\x02\0\0", b"PK\0\0"])
def test_a_header_length_that_spells_another_format_is_still_safetensors(start, tmp_path):
    header = json.dumps({"x": entry()}).encode().ljust(int.from_bytes(start, "little"))
    (tmp_path / "a").write_bytes(start + bytes(4) + header + bytes(4))
    same_weights(fa.load(tmp_path / "a"), {"x": np.zeros(1, np.float32)})


@pytest.mark.parametrize(
    ("header", "nbytes", "cause"),
    [
        ({"x": entry()}, 3, 'truncated: "x" ends at byte'),
        ({"x": entry()}, 5, "1 trailing bytes"),
        ({"x": entry(4, 8)}, 8, 'hole of 4 bytes before "x"'),
        ({"x": entry(), "y": entry(2, 6)}, 6, '"y" overlaps "x"'),
        ({"x": entry(shape=[2])}, 4, "takes 8 bytes, but its offsets span 4"),
        ({"x": entry(4, 0)}, 4, "offsets span -4"),
        ({"x": entry(dtype="F4", shape=[7])}, 4, "takes 3.5 bytes"),
        ({"x": entry(dtype="F33")}, 4, 'unknown dtype "F33"'),
        ({"x": entry(dtype=[])}, 4, "lacks a dtype"),
        ({"x": entry(shape=[-1, -1])}, 4, "whole numbers"),
        ({"x": entry(shape=[1.0])}, 4, "whole numbers"),
        ({"x": entry(shape=[True])}, 4, "whole numbers"),
        ({"x": entry(0.0)}, 4, "whole numbers"),
        ({"x": entry(shape=[1] * 65)}, 4, "up to 64"),
        ({"x": entry(0, 0, shape=[0, 1 << 62, 4])}, 0, "more elements than"),
        ({"x": entry(shape=[1 << 32, 1 << 32, 1])}, 4, "more elements than"),
        ({"x": 1}, 0, "lacks a dtype"),
        ({"__metadata__": {"a": 1}}, 0, "strings to strings"),
        (b'{"x": 1, "x": 2}', 0, "appears twice"),
        (b'{"x": ' + b"[" * 100_000, 0, "not valid JSON"),
        (b'{"\xff": 1}', 0, "not valid JSON"),
        (b"[]", 0, "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_contradicts_itself_is_refused_with_the_cause(header, nbytes, cause, tmp_path):
    path = write_safetensors(tmp_path / "bad.safetensors", header, bytes(nbytes))
    with pytest.raises(fa.FormatError, match=rf"bad\.safetensors .*{cause}"):
        fa.load(path)
    if cause not in ("up to 64", "more elements than"):  # NumPy's limits, not the format's
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(path.read_bytes())


def test_a_file_that_is_truncated_anywhere_says_so(tmp_path):
    content = write_safetensors(tmp_path / "a", {"x": entry()}, bytes(4)).read_bytes()
    for size in range(len(content)):
        (tmp_path / "a").write_bytes(content[:size])
        with pytest.raises(fa.FormatError, match="is truncated"):
            fa.load(tmp_path / "a")


def test_the_limits_hold_for_reading_and_for_writing(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes((100_000_001).to_bytes(8, "little") + b"{}")
    with pytest.raises(fa.FormatError, match="the limit is 100000000"):
        fa.load(tmp_path / "a")
    fa.save(weights := {"a": np.ones(1), "b": np.ones(1)}, tmp_path / "two")
    monkeypatch.setattr(ours, "MAX_TENSORS", 1)
    with pytest.raises(fa.FormatError, match="limit of 1 tensors"):
        fa.load(tmp_path / "two")
    with pytest.raises(fa.FormatError, match="at most 1 tensors"):
        fa.save(weights, tmp_path / "two")
    monkeypatch.setattr(ours, "MAX_HEADER_BYTES", 100)
    with pytest.raises(fa.FormatError, match="header would take"):
        fa.save({}, tmp_path / "two", metadata={"a": "b" * 100})


@posix_only("puts a control character in a file name")
def test_a_name_in_an_error_cannot_command_the_terminal(tmp_path):
    with pytest.raises(fa.FormatError) as caught:
        fa.load(write_safetensors(tmp_path / "a\x1b", {"\x1b[2J": entry(dtype="\x07")}))
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"])
def test_a_name_that_the_format_cannot_hold_is_refused(name, tmp_path):
    with pytest.raises(fa.FormatError, match="name"):
        fa.save({name: np.ones(1)}, tmp_path / "a.safetensors")
