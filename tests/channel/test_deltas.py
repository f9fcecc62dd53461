import json
import os
import pickle
import shutil
import struct
import zlib

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.base.dtypes import as_dtype
from float_array.channel.store import delta_policy
from float_array.channel.store.delta_policy import DeltaPolicy
from float_array.formats import delta
from float_array.formats.safetensors import CODES
from float_array.storage.local_store import LocalStore
from tests.channel.samples import check, publish, weights_of
from tests.support import random_view, run_python, same_bits, same_weights


@pytest.fixture
def channel(tmp_path):
    return fa.Channel(tmp_path, deltas=True)


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Record the weight files that are opened."""
    paths, real = [], LocalStore.open

    def spy(store, path, mmap):
        file = real(store, path, mmap)
        paths.extend(
            [os.path.relpath(path, tmp_path).replace(os.sep, "/")] * (f"{os.sep}model." in path)
        )
        return file

    monkeypatch.setattr(LocalStore, "open", spy)
    return paths


def files(folder):
    return sorted(path.name.split(".")[1] for path in folder.glob("model.*"))


def test_every_dtype_keeps_its_bits_with_nan_and_negative_zero(channel, tmp_path):
    rng, versions = np.random.default_rng(0), channel.follow()
    dtypes = [as_dtype(name) for name, bits in CODES.values() if bits >= 8]
    weights = {d.name: np.zeros((40, 50), d) for d in dtypes}
    for number in range(4):
        for values in weights.values():
            raw = values.view(np.uint8).reshape(-1)
            raw[rng.integers(raw.size, size=20)] = rng.integers(
                2 if values.dtype == bool else 256, size=20
            )
        weights["float32"][0, :2] = [(0.0, -0.0)[number % 2], np.nan]
        weights["float32"].view(np.uint32)[0, 1] += number  # another payload
        channel.publish(weights).result()
        assert files(tmp_path / str(number)) == ["delta" if number else "safetensors"]
        for found in (next(versions).weights, fa.load(tmp_path / str(number))):
            same_weights(found, weights)


def test_any_view_of_a_loaded_delta_is_right_across_blocks(channel, tmp_path):
    rng = np.random.default_rng(1)
    values = rng.integers(100, size=(70, 151, 200), dtype=np.int8)
    assert values.size > 2 * delta.BLOCK_VALUES
    for _ in range(3):
        values.reshape(-1)[rng.integers(values.size, size=1000)] += 1
        channel.publish({"w": values, "t": values.T}).result()
    loaded = fa.load(tmp_path / "2")
    for _ in range(15):
        view = random_view(rng, values.shape)
        same_bits(view(fa.load(tmp_path / "2")["w"]), view(values))
    same_weights(pickle.loads(pickle.dumps(loaded)), {"w": values, "t": values.T})


def test_one_percent_of_bfloat16_moved_by_a_step_takes_a_hundredth(channel, tmp_path):
    rng = np.random.default_rng(2)
    values = rng.normal(0, 0.02, 1 << 20).astype(ml_dtypes.bfloat16)
    channel.publish({"w": values}).result()
    positions = rng.choice(values.size, values.size // 100, replace=False)
    values.view(np.int16)[positions] += rng.choice(np.int16([-1, 1]), positions.size)
    channel.publish({"w": values}).result()
    assert 100 * (tmp_path / "1/model.delta").stat().st_size < values.nbytes


def test_a_long_run_has_full_versions_that_only_late_followers_read(
    channel, tmp_path, opened, monkeypatch
):
    monkeypatch.setattr(delta_policy, "_MAX_CHAIN_LENGTH", 3)
    publish(channel, 0)
    fast, slow = channel.follow(), channel.follow()
    next(fast), next(slow)
    for number in range(1, 11):
        publish(channel, number)
        opened.clear()
        assert check(next(fast)) == number and opened == [f"{number}/model.delta"]
        if number == 5:
            assert check(next(slow)) == 5
            assert opened[1:] == ["5/model.delta", "4/model.safetensors"]
    assert channel.versions() == [8, 9, 10] and files(tmp_path / "8") == ["delta", "safetensors"]
    publish(channel, 11, 12, 13)
    opened.clear()
    assert check(next(fast)) == 13 and opened == ["13/model.delta", "12/model.safetensors"]
    publish(channel, 14, 15)
    opened.clear()
    assert check(next(fast)) == 15 and opened == ["14/model.delta", "15/model.delta"]


def test_a_pinned_delta_keeps_its_bases(channel, monkeypatch):
    monkeypatch.setattr(delta_policy, "_MAX_CHAIN_LENGTH", 3)
    publish(channel, 0, 1)
    publish(channel, 2, pin="best")
    publish(channel, *range(3, 10))
    assert channel.versions() == [0, 1, 2, 8, 9] and check(channel.get("best")) == 2


def test_heavy_changes_are_stored_as_a_full_version(channel, tmp_path):
    rng = np.random.default_rng(3)
    values = rng.integers(1 << 62, size=10_000)
    for count in (0, 10_000, 3000, 3000, 3000, 3000):
        values[:count] = rng.integers(1 << 62, size=count)
        channel.publish({"w": values}, pin=str(len(channel.versions()))).result()
    forms = [files(tmp_path / str(number)) for number in range(6)]
    assert forms == [["safetensors"]] * 2 + [["delta"]] * 3 + [["delta", "safetensors"]]


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "header": lambda path: flip(path, 40),
    "changes": lambda path: flip(path, -6),
    "truncated": lambda path: os.truncate(path, 100),
    "empty": lambda path: os.truncate(path, 0),
    "missing": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_delta_is_named_and_a_follower_goes_on_at_the_next_version(
    channel, tmp_path, damage, monkeypatch
):
    publish(channel, 0)
    versions = channel.follow(timeout=0.01)
    next(versions)
    publish(channel, 1, 2)
    DAMAGE[damage](tmp_path / "1/model.delta")
    reads = [lambda: channel.get(1), lambda: fa.load(tmp_path / "2").data(), lambda: next(versions)]
    for read in reads:
        with pytest.raises(fa.FormatError, match=r"1.model\.delta"):
            read()
    with monkeypatch.context() as patch:  # as if the damage had changed no size and no date
        patch.setattr(DeltaPolicy, "_is_intact", lambda *_: True)
        publish(channel, 3)
    with pytest.raises(TimeoutError):
        next(versions)
    publish(channel, 4)
    assert check(next(versions)) == 4


def test_a_publisher_whose_base_was_deleted_or_is_not_the_newest_writes_a_full_version(
    channel, tmp_path
):
    publish(channel, 0, 1)
    shutil.rmtree(tmp_path / "0")
    with pytest.raises(fa.FormatError, match=r"[/\\]0 is missing"):
        channel.get()
    publish(channel, 2)
    assert check(channel.get()) == 2
    publish(fa.Channel(tmp_path, keep=1), 3)
    publish(channel, 4)
    assert check(channel.get()) == 4


@pytest.mark.parametrize("replaced", ["0", "1"])
def test_a_base_of_another_run_is_refused(tmp_path, replaced):
    publish(fa.Channel(tmp_path / "a", deltas=True), 0, 1, 2)
    publish(fa.Channel(tmp_path / "b", deltas=True), *((0, 9) if replaced == "1" else (8, 9)))
    shutil.copytree(tmp_path / "b" / replaced, tmp_path / "a" / replaced, dirs_exist_ok=True)
    with pytest.raises(
        fa.FormatError, match=rf"{int(replaced) + 1}.model.delta was made from other"
    ):
        fa.load(tmp_path / "a/2").data()


def write_delta(path, header, rows=b"", frames=b"", version=1):
    """Write a delta file by following the manual's definition of the format."""
    packed = delta.zstd.compress(
        header if isinstance(header, bytes) else json.dumps(header).encode()
    )
    sizes = struct.pack("<IIII", version, zlib.crc32(packed + rows), len(packed), len(rows))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"FA-DELTA" + sizes + packed + rows + frames)
    return path


def test_a_delta_written_from_the_manual_is_read(tmp_path):
    old, new = np.uint16([1, 2, 3, 4]), np.uint16([1, 0x103, 3, 5])
    fa.save({"w": old}, tmp_path / "4")
    frame = delta.zstd.compress(bytes([1, 2, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0]))
    row = struct.pack("<IIII", 2, len(frame), zlib.crc32(old), zlib.crc32(new))
    tensors = {"w": {"dtype": "U16", "shape": [4]}, "tied": "w"}
    header = {"chain": [4], "metadata": {"a": "b"}, "tensors": tensors}
    weights = fa.load(write_delta(tmp_path / "9/model.delta", header, row, frame).parent)
    same_weights(weights, {"w": new, "tied": new})
    assert weights.metadata == {"a": "b"}


def test_a_delta_past_a_limit_is_refused(tmp_path):
    path, plain = tmp_path / "1/model.delta", {"chain": [0], "metadata": {}, "tensors": {}}
    huge = {"w": {"dtype": "F64", "shape": [1 << 30], "new": True}}
    cases = {
        "delta of format 2": lambda: write_delta(path, plain, version=2),
        "100 deltas in a row": lambda: write_delta(path, plain | {"chain": list(range(101))}),
        "full weights are needed": lambda: write_delta(path, plain | {"chain": [1]}),
        "unpacks to more than": lambda: write_delta(path, b" " * (8 << 20)),
        "bytes of new tensors": lambda: write_delta(
            path, plain | {"tensors": huge}, bytes(16 << 10)
        ),
    }
    for message, write in cases.items():
        with pytest.raises(fa.FormatError, match=message):
            fa.load(write())


def test_a_publish_that_is_queued_behind_one_that_fails_is_right(channel):
    publish(channel, 0)
    late, writer = fa.promise(fa.Spec((), "int64"))
    failing = channel.publish({**weights_of(7), "number": late})
    second = channel.publish(weights_of(1))
    writer.fail(ZeroDivisionError())
    assert isinstance(failing.exception(), ZeroDivisionError) and second.result() == 1
    assert check(channel.get()) == 1


@pytest.mark.slow
def test_a_publisher_holds_one_copy_and_load_streams(tmp_path):
    code = """
        weights = {str(i): np.ones(16 << 20, np.int16) for i in range(4)}
        channel, before = fa.Channel(sys.argv[1], deltas=True), peak_mib()
        for step in range(3):
            for values in weights.values():
                values[step::100] += 1
            channel.publish(weights).result()
        print(peak_mib() - before)
    """
    assert float(run_python(code, tmp_path).stdout) < 128 + 40
    code = "before = peak_mib(); fa.digest(fa.load(sys.argv[1])); print(peak_mib() - before)"
    assert float(run_python(code, tmp_path / "2").stdout) < 80
