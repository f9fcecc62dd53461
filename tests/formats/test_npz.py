import io
import os
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.checkpoints.samples import (
    bytes_read,
    loads_as,
    peak_of_converting,
    random_bits,
    survives_replacement,
    version,
)
from tests.platforms import posix_only
from tests.support import run_python, same_bits, same_weights

SAVERS = [np.savez, np.savez_compressed]


def variety():
    weights = {code: random_bits(code, (3, 4)) for code in "?bhiqBHIQefdFD"}
    cube = np.arange(120, dtype=np.float32).reshape(4, 1, 5, 6)
    weights |= {"fortran": np.asfortranarray(cube), "0d": np.array(2.5), "a/é.b": np.zeros((0, 2))}
    return weights | {"large": np.arange(1_200_000, dtype=np.int32).reshape(1000, -1).T}


def npy_bytes(values, **options):
    np.lib.format.write_array(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def zipped(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("savez", SAVERS)
@pytest.mark.parametrize("order", "<>")
def test_what_numpy_saves_loads_equal(savez, order, tmp_path):
    weights = variety() if order == "<" else variety() | {"large": np.arange(3)}
    stored = {name: x.byteswap().view(x.dtype.newbyteorder()) for name, x in weights.items()}
    with open(tmp_path / "misnamed.safetensors", "wb") as file:
        savez(file, **(weights if order == "<" else stored))
    loads_as(file.name, weights)
    assert list(fa.load(file.name)) == list(weights)


@pytest.mark.parametrize("npy_version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_is_one_array_whatever_the_file_is_called(npy_version, tmp_path):
    values = np.arange(24.0).reshape(2, 3, 4).T
    (tmp_path / "x").write_bytes(npy_bytes(values.astype(">f8"), version=npy_version))
    loads_as(tmp_path / "x", {"arr_0": values})
    survives_replacement(tmp_path / "x", {"arr_0": values})


def test_a_header_from_python_2_or_another_writer_loads(tmp_path):
    header = b'{"shape":(2L, 1L),"fortran_order":False,"descr":"|u1"}\n'
    (tmp_path / "x").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + b"\1\2")
    same_bits(fa.load(tmp_path / "x")["arr_0"], np.uint8([[1], [2]]))


def test_zip64_is_read_and_written(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        np.savez(tmp_path / "theirs.npz", **version(1))
        fa.save(version(1), tmp_path / "ours.npz", metadata={"a": "b"})
    for name in ("theirs.npz", "ours.npz"):
        assert b"PK\x06\x06" in (tmp_path / name).read_bytes()
        same_weights(fa.load(tmp_path / name), version(1))
        same_weights(np.load(tmp_path / name), version(1))


@pytest.mark.parametrize("savez", SAVERS)
def test_load_reads_only_headers_and_each_member_is_read_once(savez, tmp_path):
    values = random_bits("uint8", (2048, 1024))
    savez(path := tmp_path / "a.npz", a=values, b=values)
    fa.load(path)
    before = bytes_read()
    array = fa.load(path, mmap=False)["b"]
    assert bytes_read() - before < 100_000
    for row in range(2047, 0, -100):
        same_bits(array[row], values[row])
    assert bytes_read() - before < 1.1 * values.nbytes
    survives_replacement(path, {"a": values, "b": values})


def test_non_numeric_arrays_are_skipped_with_a_warning_and_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    others = {"o": np.array([Trap()]), "s": np.array("text"), "r": np.zeros(1, "i4,f4")}
    others |= {"d": np.zeros(1, "M8[s]"), "b": np.ones(1, ml_dtypes.bfloat16)}
    np.savez(tmp_path / "a.npz", x=np.ones(2), **others)
    with pytest.warns(UserWarning, match=r'"o" \(dtype \|O\), "s".*"r".*"d".*"b"') as caught:
        assert list(fa.load(tmp_path / "a.npz")) == ["x"]
    assert [warning.filename for warning in caught] == [__file__]
    np.save(tmp_path / "a.npy", others["o"])
    with pytest.raises(fa.FormatError, match="not numbers"):
        fa.load(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_archive_is_refused_with_the_cause(tmp_path):
    path, good = tmp_path / "a.npz", npy_bytes(np.arange(1000))

    def refused(cause, members=None, method=zipfile.ZIP_STORED, edit=lambda content: content):
        content = bytearray(zipped(path, members or {"a.npy": good}, method).read_bytes())
        path.write_bytes(edit(content))
        with pytest.raises(fa.FormatError, match=cause):
            fa.load(path).data()

    def field(at, value):
        def edit(content):
            start = content.rindex(b"PK\1\2") + at
            content[start : start + len(value)] = value
            return content

        return edit

    refused("directory is truncated", edit=lambda content: content[:-30])
    refused('"a" is truncated', {"a.npy": good[:-1]})
    refused("neither an npz nor a torch file", {"model/weights.bin": b"1"})
    refused("other than deflate", method=zipfile.ZIP_BZIP2)
    refused("encrypted", edit=field(8, b"\1"))
    refused("fails its checksum", method=zipfile.ZIP_DEFLATED, edit=field(16, b"1234"))
    refused("fewer than", method=zipfile.ZIP_DEFLATED, edit=field(24, b"\0\0\1\0"))
    refused("claims 2130706432 bytes", method=zipfile.ZIP_DEFLATED, edit=field(24, b"\0\0\0\x7f"))
    refused("overlaps", {"a.npy": good, "b.npy": good}, edit=field(42, bytes(4)))
    refused("two members", {"a.npy": good, "b.npy": good}, edit=field(46, b"a"))


def test_numpy_loads_what_we_save_and_we_map_it(tmp_path):
    weights = variety()
    lazy = weights | {"large": fa.chunked(weights["large"].T).T}
    fa.save(lazy, path := tmp_path / "a.npz", metadata={"step": "é"})
    same_weights(np.load(path), weights)
    loaded = fa.load(path)
    assert loaded.metadata == {"step": "é"}
    mapped = fa.load(path, mmap=True).values()
    assert all(x._fa_source.peek().ctypes.data % 64 == 0 for x in mapped if x.size)
    same_weights(loaded, weights)


def test_the_same_content_gives_the_same_bytes_at_any_time(tmp_path, monkeypatch):
    fa.save(version(1), tmp_path / "a.npz", metadata={"x": "1", "y": "2"})
    monkeypatch.setattr(time, "time", lambda: 2e9)
    fa.save(dict(reversed(version(1).items())), tmp_path / "b.npz", metadata={"y": "2", "x": "1"})
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()


def test_a_file_with_no_arrays_round_trips_any_metadata(tmp_path):
    for metadata in ({}, {"a": "PK\5\6" * 9}, {"a": "b" * 70_000}):
        fa.save({}, tmp_path / "a.npz", metadata=metadata)
        loaded = fa.load(tmp_path / "a.npz")
        assert (len(loaded), loaded.metadata) == (0, metadata)


def test_dtypes_names_and_options_that_npz_lacks_are_refused(tmp_path):
    path = tmp_path / "a.npz"
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4):
        with pytest.raises(fa.DTypeError, match=r'"x" has dtype .* npz cannot name'):
            fa.save({"x": np.ones(1, dtype)}, path)
    for name in ("a\0b", "\ud800", "a" * 70_000):
        with pytest.raises(fa.FormatError, match="cannot hold the name"):
            fa.save({name: np.ones(1)}, path)
    for options in ({"max_shard_size": 64}, {"executor": ThreadPoolExecutor()}):
        with pytest.raises(fa.FormatError, match="one stream"):
            fa.save(version(1), path, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_huge_member_streams_in_and_out_in_bounded_memory(tmp_path):
    values = np.broadcast_to(np.arange(1024, dtype=">i8"), (16384, 1024))  # 128 MiB
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", npy_bytes(values))
    assert peak_of_converting(tmp_path / "a.npz", tmp_path / "b.npz") < 40
    assert np.array_equal(np.load(tmp_path / "b.npz")["x"], values)
    (tmp_path / "b.npz").unlink()


@pytest.mark.slow
@posix_only("limits the file size")
def test_decompressing_leaves_no_file_and_says_where_the_disk_filled(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones(1 << 16))
    code = """
        import os, pytest, resource
        array = fa.load(sys.argv[1])["x"]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(OSError, match="set TMPDIR"):
            array.data()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert array.data().all() and os.listdir(os.environ["TMPDIR"]) == ["a.npz"]
    """
    run_python(code, tmp_path / "a.npz", env=os.environ | {"TMPDIR": str(tmp_path)})


def test_arrays_saved_one_after_another_to_an_npy_file_all_load(tmp_path):
    weights = {"arr_0": np.arange(3, dtype=np.int8), "arr_1": np.eye(2)}
    with open(path := tmp_path / "a.npy", "wb") as file:
        for values in weights.values():
            np.save(file, values)
    loads_as(path, weights)
    with open(path, "ab") as file:
        np.save(file, np.array(["words"]))
    with pytest.warns(UserWarning, match="bytes after its end"):
        assert list(fa.load(path)) == list(weights)
