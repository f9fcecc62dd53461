"""Fuzz each parser. A mutated file must either load and be readable, or raise FormatError.

A follower gets mutated replies from a server. It must return the published values, or raise one of
its documented errors.
"""

import argparse
import collections
import io
import json
import logging
import multiprocessing
import os
import pickle
import pickletools
import random
import re
import resource
import shutil
import signal
import socket
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import gguf
import ml_dtypes
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import xxhash

import float_array as fa
from float_array.channel.http.client import Client
from float_array.formats.delta import ROW, compressed, decompressed
from float_array.formats.packed import PackedArray

FULL_COUNT = 100_000

# The memory and CPU time that parsing one file may use, beyond what the process used before.
_MAX_BYTES = 512 << 20
_MAX_CPU_SECONDS = 5

_BATCH = 2000
_VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)

_EDGES = [0, 1, 2, 7, 8, 31, 32, 64, 65, 127, 128, 255, 256]
_EDGES += [(1 << bits) + step for bits in (15, 16, 31, 32, 40, 63) for step in (-1, 0)] + [-1]
_WORDS = b'null true -1 1.5 1e400 NaN "" [] {} [[]] () "\\ud800" "../x" "\\u0000" "F4" L'.split()
_ODD_VALUES = [
    None,
    True,
    1.5,
    "",
    "K",
    b"x",
    (),
    (0,),
    (1, 1),
    ((),),
    [],
    {},
    {"neg": True},
    1 << 70,
]
_TOKEN = re.compile(rb"""[0-9]+|"[^"]*"|'[^']*'|\[[^][]*\]|\{[^{}]*\}|\([^()]*\)""")


def _safetensors(path: Path) -> Iterator[None]:
    yield fa.save({"a": _VALUES, "b": np.int8(1), "c": np.zeros((0, 2))}, path / "x.safetensors")
    tree = {"w": [_VALUES.astype(ml_dtypes.bfloat16), (1, None)], 2: "text"}
    yield fa.save(tree, path / "x.safetensors")
    packed = PackedArray(fa.asarray(np.ones(3, np.uint8)), (6,), np.dtype("float4_e2m1fn"), "p")
    yield fa.save({"p": packed}, path / "x.safetensors")


def _index(path: Path) -> Iterator[None]:
    shards = {"a": "1.safetensors", "b": "./1.safetensors", "c": "2.safetensors"}
    for names in ("a", "abc"):
        index = {"metadata": {"total_size": 72}, "weight_map": {n: shards[n] for n in names}}
        (path / "x").write_text(json.dumps(index))
        yield


def _npy(path: Path) -> Iterator[None]:
    for values in (_VALUES, _VALUES.T.astype(">f8"), np.True_, np.zeros((0, 3), np.complex64)):
        yield np.save(path / "x.npy", values)


def _npz(path: Path) -> Iterator[None]:
    yield np.savez(path / "x.npz", a=_VALUES.T, b=np.array("text"))
    yield np.savez_compressed(path / "x.npz", a=_VALUES, b=_VALUES.astype(">i2").T)
    yield fa.save({"a": [_VALUES, 1]}, path / "x.npz")


def _gguf(path: Path) -> Iterator[None]:
    for kind in ("F32", "BF16", "Q8_0", "Q4_0"):
        order = gguf.GGUFEndian.BIG if kind == "F32" else gguf.GGUFEndian.LITTLE
        writer, code = gguf.GGUFWriter(path / "x", "a", endianess=order), gguf.GGMLQuantizationType
        writer.add_custom_alignment(32)
        writer.add_array("k", {"F32": [1.5, 2.5], "BF16": [[1], [2]]}.get(kind, ["a", "bc"]))
        values = gguf.quantize(np.arange(64, dtype=np.float32).reshape(2, 32), code[kind])
        writer.add_tensor("w", values, raw_dtype=code[kind])
        writer.add_tensor("b", _VALUES)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        yield writer.close()


def _torch(path: Path, zipped: bool) -> Iterator[None]:
    x = torch.arange(6.0).reshape(2, 3)
    trees = [
        (collections.OrderedDict(a=x.T, b=x[:, ::2]), 2),
        ({"p": torch.nn.Parameter(x), 1: [1.5, "s", None, x.shape, argparse.Namespace(a=1)]}, 2),
        ([x.to(torch.uint16).expand(2, 2, 3), torch.tensor(1j).conj()], 4),
        ({"n": _VALUES.T, "s": np.float64(2), "b": {1, b"x"}}, 2),
        ({"n": _VALUES[None].transpose(1, 0, 2), "c": collections.Counter("ab")}, 5),
    ]
    for tree, protocol in trees:
        torch.save(
            tree, path / "x", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
        )
        if zipped:  # without the members that no reader needs, so that mutations hit the others
            with zipfile.ZipFile(path / "x") as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(path / "x", "w") as archive:
                for name in filter(re.compile("x/(data[./]|byteorder)").match, members):
                    archive.writestr(zipfile.ZipInfo(name), members[name])
        yield


def _distributed(path: Path) -> Iterator[None]:
    """Write a DCP metadata file. Its data file goes into the folder of the mutated files."""
    x = torch.arange(6.0).reshape(2, 3)
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"w": x.T, "o": [{"s": x[0, 0], "lr": 0.5}]}, checkpoint_id=path, no_dist=True)
    (path / "__0_0.distcp").rename(path.parent / "__0_0.distcp")
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.storage_meta = None  # it has a random name in it
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    yield


def _delta(path: Path) -> Iterator[None]:
    """Write deltas of one base version, which is stored next to the folder of the mutated files."""
    base = {"a": np.arange(3000, dtype=np.float32).reshape(3, -1), "b": np.int8(1)}
    fa.save(base, path.parent.parent / "0")
    moved = base["a"] + (base["a"] % 100 == 0)
    for tree in ({**base, "a": moved}, {"a": moved, "tied": moved, "new": [_VALUES, 1]}):
        with tempfile.TemporaryDirectory() as folder, fa.Channel(folder, deltas=True) as channel:
            channel.publish(base).result()
            channel.publish(tree).result()
            shutil.copy(Path(folder, "1", "model.delta"), path)
        yield


# Each sampler repeatedly writes one valid file into an empty folder, and then yields.
_SAMPLERS: dict[str, Callable[[Path], Iterator[None]]] = {
    "safetensors": _safetensors,
    "index": _index,
    "npy": _npy,
    "npz": _npz,
    "GGUF": _gguf,
    "torch zip": lambda path: _torch(path, True),
    "torch legacy": lambda path: _torch(path, False),
    "torch distributed": _distributed,
    "delta": _delta,
}


def _samples(parser: str, scratch: Path) -> list[bytes]:
    folder, samples = Path(tempfile.mkdtemp(dir=scratch)), []
    for _ in _SAMPLERS[parser](folder):
        (file,) = folder.iterdir()
        samples.append(file.read_bytes())
        file.unlink()
    return samples


def _mutate_bytes(content: bytearray, rng: random.Random) -> None:
    at, kind = rng.randrange(len(content) or 1), rng.randrange(10)
    other, length = rng.randrange(len(content) or 1), rng.choice([1, 1, 2, 4, 8, 30])
    if kind < 2 and content:
        content[at] ^= 1 << rng.randrange(8)
    elif kind < 4:
        content[at : at + 1] = rng.randbytes(1)
    elif kind < 6:
        width = rng.choice([1, 2, 4, 8])
        content[at : at + width] = (rng.choice(_EDGES) % 256**width).to_bytes(width, "little")
    elif kind < 8:  # copy another part of the file, which is likely to parse
        content[at : at + length] = content[other : other + length]
    elif kind == 8:
        content[at:at] = content[other : other + length] * rng.choice([1, 1, 2, 200])
    else:
        del content[at : at + length if rng.random() < 0.7 else None]


def _mutate_text(content: bytearray, rng: random.Random, start: int, end: int) -> int:
    """Replace one token of a textual header. Returns how much longer that made it."""
    tokens = list(
        _TOKEN.finditer(bytes(content), rng.choice([start, rng.randint(start, end)]), end)
    )
    if not tokens:
        return 0
    token = rng.choice(tokens)
    words = [rng.choice(_WORDS), b"%d" % rng.choice(_EDGES), rng.choice(tokens)[0]]
    content[token.start() : token.end()] = word = rng.choice(words)
    return len(word) - len(token[0])


@cache
def _pickle_steps(sample: bytes) -> list[slice]:
    """Return each opcode's byte range, in a lone pickle or a legacy torch file's fourth pickle."""
    stream, pickles = io.BytesIO(sample), list[list[Any]]()
    while len(pickles) < 4 and stream.tell() < len(sample):
        pickles.append([at for _, _, at in pickletools.genops(stream)])
    return [slice(*pair) for pair in pairwise(pickles[-1])]


def _mutate_pickle(sample: bytes, rng: random.Random) -> bytearray:
    """Replace whole opcodes, which usually gives a valid pickle with a wrong value somewhere."""
    content, steps = bytearray(sample), _pickle_steps(sample)
    for i in sorted(rng.sample(range(len(steps)), rng.choice([1, 1, 2])), reverse=True):
        value = pickle.dumps(rng.choice([*_EDGES, *_ODD_VALUES]), 3)[2:-1]
        recall = pickle.BINGET + bytes([rng.randrange(30)])
        replace = sample[steps[i]] + pickle.POP
        choices = [value, sample[rng.choice(steps)], replace + value, replace + recall]
        content[steps[i]] = rng.choice(choices)
    return content


def _mutate_delta(sample: bytes, rng: random.Random) -> bytearray:
    """Mutate the decompressed content, and correct the checksum so that the content is parsed."""
    stream = io.BytesIO(sample)
    start, _, header_bytes, table_bytes = struct.unpack("<12sIII", stream.read(24))
    text = bytearray(decompressed(stream.read(header_bytes), 1 << 20))
    rows = np.frombuffer(stream.read(table_bytes), ROW).copy()
    frames, kind = [stream.read(length) for length in rows["length"]], rng.randrange(3)
    if kind == 0:
        _mutate_text(text, rng, 0, len(text))
    elif kind == 1:
        i = rng.choice(np.flatnonzero(rows["count"]))
        _mutate_bytes(planes := bytearray(decompressed(frames[i], 1 << 20)), rng)
        frames[i] = compressed(bytes(planes))
        rows["length"][i] = len(frames[i])
    header, table = compressed(bytes(text)), bytearray(rows)
    if kind == 2:
        _mutate_bytes(table, rng)
    sizes = struct.pack("<III", zlib.crc32(header + table), len(header), len(table))
    return bytearray(b"".join([start, sizes, header, table, *frames]))


def _mutant(parser: str, sample: bytes, rng: random.Random) -> bytearray:
    if parser == "delta" and rng.random() < 0.8:
        return _mutate_delta(sample, rng)
    # A zip holds the same kind of pickle as a legacy file.
    if parser in ("torch legacy", "torch distributed") and rng.random() < 0.5:
        return _mutate_pickle(sample, rng)
    content = bytearray(sample)
    # Where a textual header's length is stored. It is corrected, so that the text is parsed.
    length = {"safetensors": slice(0, 8), "npy": slice(8, 10), "index": slice(0, 0)}.get(parser)
    textual = length is not None and rng.random() < 0.6
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        if length is None or not textual:
            _mutate_bytes(content, rng)
            continue
        size = int.from_bytes(content[length], "little") if length.stop else len(content)
        size += _mutate_text(content, rng, length.stop, length.stop + size)
        if length.stop:
            content[length] = size.to_bytes(length.stop - length.start, "little")
    return content


def _load_and_read(path: Path, mmap: bool) -> None:
    weights = fa.load(path, mmap=mmap)
    for array in weights.values():
        array = array.packed if isinstance(array, PackedArray) else array
        if array.nbytes < 1 << 20:
            assert array.data().shape == array.shape and array.data().dtype == array.dtype
        else:
            collections.deque(array.chunks(), maxlen=0)
    with suppress(fa.ShapeError):  # valid names may have no tree, as "a" and "a.b" have none
        weights.to_nested()


# What a follower reads from a server, and the end of the path of the replies that are mutated.
_REPLIES = {"version list": ".versions.json", "manifest": ".channel.json", "HTTP reply": ""}
_REPLIES_PER_FILE = 0.1  # following a version takes about ten times as long as parsing a file


def _served_run(folder: Path) -> tuple[dict[str, bytes], list[str]]:
    """Publish a sharded version and a delta. Return the files by URL path, and both digests."""
    weights, digests = {"a": np.arange(3000, dtype=np.float32), "b": _VALUES}, []
    with fa.Channel(folder, deltas=True, max_shard_size=1000) as channel:
        for pin in ("best", None):
            weights["a"][len(digests)] = -1
            channel.publish(weights, pin=pin).result()
            digests.append(fa.digest(weights))
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {f"/{path.relative_to(folder)}": path.read_bytes() for path in files}, digests


def _mutate_json(sample: bytes, rng: random.Random) -> bytes:
    """Mutate a JSON file. A manifest's own checksum is corrected, so that its content is used."""
    content = bytearray(sample)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if rng.random() < 0.8:
            _mutate_text(content, rng, 0, len(content))
        else:
            _mutate_bytes(content, rng)
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        (fields := json.loads(content)).pop("xxh3")
        checksum = xxhash.xxh3_64_hexdigest(json.dumps(fields, separators=(",", ":")).encode())
        return json.dumps(fields | {"xxh3": checksum}).encode()
    return bytes(content)


def _reply(content: bytes | None, wanted: str | None, style: int) -> bytes:
    """Return a valid reply with a file: the range `wanted`, or all of it, plain or chunked."""
    if content is None:
        return b"HTTP/1.1 404 No\r\nContent-Type: text/plain\r\nContent-Length: 2\r\n\r\nno"
    status, headers = "200 OK", ""
    if style == 0 and wanted:
        start, last = map(int, wanted.removeprefix("bytes=").split("-"))
        last = min(last, len(content) - 1)
        status, headers = "206 OK", f"Content-Range: bytes {start}-{last}/{len(content)}\r\n"
        content = content[start : last + 1]
    if style == 1:
        headers += "Transfer-Encoding: chunked"
        content = b"%x\r\n%b\r\n0\r\n\r\n" % (len(content), content)
    else:
        headers += f"Content-Length: {len(content)}"
    return f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + content


def _mutate_reply(sample: bytes, rng: random.Random) -> bytes:
    end = sample.index(b"\r\n\r\n") + rng.choice([4, 4, 12, len(sample)])
    content = bytearray(sample[:end])
    if rng.random() < 0.5:
        _mutate_text(content, rng, 0, len(content))
    else:
        _mutate_bytes(content, rng)
    return bytes(content) + sample[end:]


class _CannedConnection(HTTPConnection):
    """A connection that reaches no network, and whose one reply is `answer(path, range)`."""

    def __init__(self, answer: Callable[[str, str | None], bytes]) -> None:
        super().__init__("unused")
        self._answer = answer

    def connect(self) -> None:
        self.sock, self._peer = socket.socketpair()

    def request(self, method: str, url: str, *_: Any, **options: Any) -> None:
        super().request(method, url, **options)
        with self._peer:
            self._peer.recv(1 << 16)
            self._peer.sendall(self._answer(url.partition("?")[0], options["headers"].get("Range")))

    def getresponse(self) -> HTTPResponse:
        response = super().getresponse()
        self.sock = None  # so that the connection is not used again
        return response


def _follow_mutant(parser: str, files: dict[str, bytes], digests: list[str], seed: str) -> bool:
    """Get a version from a server that mutates one file's replies. Return whether that worked."""
    rng = random.Random(seed)
    victim = rng.choice(sorted(path for path in files if path.endswith(_REPLIES[parser])))
    style, wanted = rng.randrange(3), rng.choice([None, None, "best"])
    if parser != "HTTP reply":
        files = files | {victim: _mutate_json(files[victim], rng)}

    def answer(path: str, wanted: str | None) -> bytes:
        reply = _reply(files.get(path), wanted, style)
        is_victim = parser == "HTTP reply" and path == victim
        return _mutate_reply(reply, random.Random(seed)) if is_victim else reply

    options = {"retry_config": {"retry_timeout": timedelta(0)}}
    with mock.patch.object(Client, "new_connection", lambda *_: _CannedConnection(answer)):
        try:
            channel = fa.Channel("http://127.0.0.1", storage_options=options)
            number, weights = channel.get(wanted, timeout=0, pending=rng.random() < 0.3)
            weights.wait()
        except (fa.FormatError, OSError):
            return False
        except KeyError as error:
            assert re.search("no version|has the pin", str(error)), error
            return False
    # A manifest can name one shard as its entry, so some tensors are absent, but none is wrong.
    assert fa.digest(weights) == digests[number] or (parser == "manifest" and len(weights) < 2)
    return True


def _follow_batch(parser: str, run: Any, count: int, seed: str) -> int:
    """Follow `count` servers with mutated replies, and return how many gave a version."""
    logging.getLogger("float_array").setLevel(logging.CRITICAL)
    followed = 0
    for number in range(count):
        signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
        try:
            followed += _follow_mutant(parser, *run, f"{seed} {number}")
        except (Exception, SystemExit) as error:
            raise AssertionError(f"{parser}: {error!r} from the seed '{seed} {number}'") from error
    signal.setitimer(signal.ITIMER_PROF, 0)
    return followed


def _too_slow(*_: object) -> NoReturn:
    raise SystemExit(f"It took more than {_MAX_CPU_SECONDS} s.")  # no parser catches it


def _set_limits() -> None:
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _too_slow)
    with suppress(FileNotFoundError), open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[5]) * resource.getpagesize() + _MAX_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _try_batch(parser: str, samples: list[bytes], count: int, seed: str, scratch: Path) -> int:
    """Parse `count` mutated files, and return how many of them loaded."""
    rng, path, loaded = random.Random(seed), scratch / f"mutant-{os.getpid()}", 0
    with open(path, "wb", buffering=0) as file:
        for number in range(count):
            content = _mutant(parser, rng.choice(samples), rng)
            os.pwrite(file.fileno(), content, 0)
            file.truncate(len(content))
            signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
            try:
                _load_and_read(path, mmap=number % 2 == 0)
                loaded += 1
            except fa.FormatError:
                pass
            except (Exception, SystemExit) as error:
                raise AssertionError(f"{parser}: {error!r} from {bytes(content)!r}") from error
    signal.setitimer(signal.ITIMER_PROF, 0)
    return loaded


def run(count: int, seed: int) -> str:
    """Try `count` mutated files on each parser. A fault raises AssertionError, with the file."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as folder:
        scratch = Path(folder, "files")
        fa.save({"a": _VALUES, "b": _VALUES}, scratch / "1.safetensors")
        fa.save({"c": _VALUES}, scratch / "2.safetensors")
        samples = {parser: _samples(parser, scratch) for parser in _SAMPLERS}
        for sample in [sample for some in samples.values() for sample in some]:
            (scratch / "sample").write_bytes(sample)
            with warnings.catch_warnings(action="ignore"):
                _load_and_read(scratch / "sample", mmap=False)
        served, replies = _served_run(Path(folder, "run")), max(1, int(count * _REPLIES_PER_FILE))
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(mp_context=fork, initializer=_set_limits)
        try:
            batches = {
                parser: [
                    pool.submit(
                        _try_batch, parser, some, min(_BATCH, count - i), f"{seed} {i}", scratch
                    )
                    for i in range(0, count, _BATCH)
                ]
                for parser, some in samples.items()
            }
            follows = {
                parser: [
                    pool.submit(
                        _follow_batch, parser, served, min(_BATCH, replies - i), f"{seed} {i}"
                    )
                    for i in range(0, replies, _BATCH)
                ]
                for parser in _REPLIES
            }
            followed = {parser: sum(b.result() for b in some) for parser, some in follows.items()}
            loaded = {parser: sum(b.result() for b in some) for parser, some in batches.items()}
        finally:
            pool.shutdown(cancel_futures=True)
    counts, intact = (
        ", ".join(f"{x} {n:,}" for x, n in each.items()) for each in (loaded, followed)
    )
    return (
        f"{count:,} mutated files for each of {len(loaded)} parsers; "
        f"loaded and read: {counts}; the rest raised FormatError. "
        f"{replies:,} servers with each kind of mutated reply; gave the published values: "
        f"{intact}; the rest raised a documented error"
    )
