"""Malicious and invalid pickles, which must be rejected in bounded time and memory."""

import pickle
import struct
import zipfile

import pytest

import float_array as fa
from float_array.formats.torch import safe_unpickle
from tests.support import run_python


def archive(path, steps, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as file:
        file.writestr("a/data.pkl", b"\x80\x02" + steps + b".")
        file.writestr("a/data/0", bytes(16))
    return path


def value(plain):
    """Return the opcodes that push `plain`."""
    return pickle.dumps(plain, 2)[2:-1]


def tensor(offset=0, shape=(4,), strides=(1,), key="0", kind=b"Float"):
    storage = b"(" + value("storage") + b"ctorch\n" + kind + b"Storage\n" + value(key) + b"NK\4tQ"
    arguments = storage + value(offset) + value(shape) + value(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"\x89}tR"


def text(length):
    return b"X" + struct.pack("<I", length) + b"x" * length


DOUBLING = b")" + b"2\x86" * 90  # a tuple that holds one tuple twice, 90 levels down
BOMBS = {
    "a memo number": b"Nr\xff\xff\xff\x7f",
    "a long string that is not there": b"\x8e" + struct.pack("<Q", 1 << 40),
    "a doubling tree": DOUBLING,
    "a doubling key": b"}" + DOUBLING + b"Ns",
    "a doubling member of a set": b"](\x8f(" + DOUBLING + b"\x90e",
    "a doubling shape": tensor().replace(value((4,)), DOUBLING),
    "a doubling storage": tensor().replace(value("0"), DOUBLING),
    "a doubling tree of tensors": tensor() + b"2\x86" * 90,
    "a doubling tree of skipped things": b"ca\nb\n" + b"2\x86" * 90,
    "deep tuples": b")" + b"\x85" * 100_000,
    "deep calls": b"ca\nb\n" + b")R" * 100_000,
    "deep parameters": b"ctorch._utils\n_rebuild_parameter\n"
    + b"2" * 5000
    + b"N"
    + b"\x85R" * 5001,
    "one string many times": b"(" + text(100_000) + b"2" * 50_000 + b"l",
    "one long key over many lists": b"}" + text(100_000) + b"(" + b"]" * 50_000 + b"ls",
    "one long name of many classes": text(100_000) + b"q\0(" + b"h\0h\0\x93" * 20_000 + b"l",
    "keys with one hash": b"}("
    + b"".join(value(i * (2**61 - 1)) + b"N" for i in range(30_000))
    + b"u",
    "one wide string many times": value([[["\U0001f600" * 40_000] * 8] * 8] * 5),
    "one dict many times": b"(" + value(dict.fromkeys(range(20_000))) + b"2" * 100_000 + b"l",
    "one path of many parts": b"cpathlib\nPath\n(" + text(100_000) + b"2" * 50_000 + b"tR",
    "bytes many times": b"(" + value(bytes(100_000)) + b"2" * 50_000 + b"l",
    "a number too long to print": b"(" + value(1 << 100_000) + b"l",
    "a huge expansion": tensor(shape=(1 << 20, 1 << 20), strides=(0, 0)),
}


@pytest.mark.slow
def test_no_pickle_can_blow_up_time_or_memory(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore")
        if sys.platform != "win32":
            import resource
            resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        before = peak_mib()
        for path in sys.argv[1:]:
            try:
                fa.load(path).to_nested()
            except fa.FormatError as error:
                assert len(str(error)) < 2000
            assert peak_mib() - before < 100, path
    """
    paths = [archive(tmp_path / name, steps) for name, steps in BOMBS.items()]
    run_python(code, *paths, archive(tmp_path / "deflated", b"]" * 10**7, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (tensor(offset=1), "past the end of its storage"),
        (tensor(shape=(2, 2), strides=(1 << 62, 1 << 62)), "past the end of its storage"),
        (tensor(offset=3, strides=(-1,)), "offset and strides"),
        (tensor(strides=()), "offset and strides"),
        (tensor(shape=(-4,)), "whole numbers"),
        (tensor(key="1"), '"a/data/1" is missing'),
        (tensor(kind=b"Odd"), "no known kind"),
        (BOMBS["a huge expansion"], "bytes of tensors for a file of"),
        (BOMBS["deep tuples"], "100 levels of nesting"),
        (BOMBS["one string many times"], "bytes of names and plain values"),
        (b"t", "pickle is truncated or invalid"),
        (b"K\1K\1K\1s", "pickle is truncated or invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_pickle_is_refused_with_the_cause(steps, cause, tmp_path):
    assert fa.load(archive(tmp_path / "good", tensor()))["arr_0"].data().tolist() == [0] * 4
    with pytest.raises(fa.FormatError, match=cause):
        fa.load(archive(tmp_path / "bad", steps))


def test_a_pickle_with_too_many_steps_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(safe_unpickle, "MAX_PICKLE_STEPS", 100)
    with pytest.raises(fa.FormatError, match="limit of 100 steps"):
        fa.load(archive(tmp_path / "a", b"N0" * 50 + b"}"))


def test_the_forms_that_python_2_wrote_load(tmp_path):
    pairs = b"]](U\x01w" + tensor() + b"ea](U\x01nL7L\nea"
    weights = fa.load(
        archive(tmp_path / "a", b"ccollections\nOrderedDict\nq\x01" + pairs + b"\x85R")
    )
    assert weights.to_nested()["n"] == 7 and weights["w"].shape == (4,)
