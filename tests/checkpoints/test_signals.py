"""Saves interrupted by a signal or a fork. `stress/interrupts.py` tries every point in a save."""

import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm import tqdm

import float_array as fa
from float_array.storage import local_store
from tests.support import PATIENCE, run_python

ONE, TWO = {"w": np.float32([1])}, {"w": np.float32([2])}


@pytest.fixture
def on_signal():
    """Give a function that installs a handler, and returns a function that sends the signal."""
    before = signal.getsignal(signal.SIGUSR1)

    def install(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    yield install
    signal.signal(signal.SIGUSR1, before)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["a.safetensors", "b.safetensors"])
def test_a_handlers_save_commits_last_when_another_holds_the_folder(
    name, on_signal, monkeypatch, tmp_path
):
    entered, replace = threading.Event(), os.replace
    send = on_signal(lambda: entered.set() or fa.save(TWO, tmp_path / name))

    def signalling(*paths):
        if not entered.is_set():
            send()
            entered.wait(PATIENCE)
        replace(*paths)

    monkeypatch.setattr(os, "replace", signalling)
    fa.save(ONE, tmp_path / "a.safetensors")
    assert fa.load(tmp_path / name)["w"].item() == 2


@pytest.mark.slow
def test_a_handlers_save_replaces_one_whose_inputs_stay_pending(on_signal, tmp_path):
    pending, writer = fa.promise(fa.Spec(1))
    earlier = fa.save_async({"w": pending}, tmp_path)
    on_signal(lambda: fa.save(TWO, tmp_path))()
    writer.finish()
    earlier.result(PATIENCE)
    assert fa.load(tmp_path)["w"].item() == 2


def test_a_handler_can_show_a_bar_while_another_is_being_drawn(on_signal, tmp_path, capsys):
    with tqdm.get_lock():
        on_signal(lambda: fa.save(TWO, tmp_path, progress=True))()
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz"])
def test_ctrl_c_stops_a_long_save_and_leaves_the_old_one(name, on_signal, tmp_path):
    send, first, chunks = on_signal(interrupt), threading.Lock(), []

    def chunk(_):
        chunks.append(first.acquire(blocking=False) and send())
        return np.zeros(1, np.float32)

    fa.save(ONE, tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        fa.save({"w": fa.from_chunks(chunk, (10**6,), max_chunk_size=1)}, tmp_path / name)
    assert len(chunks) < 10**5 and os.listdir(tmp_path) == [name]
    assert fa.load(tmp_path / name)["w"].item() == 1


def test_ctrl_c_stops_the_workers_of_a_save(on_signal, tmp_path):
    send, first, chunks = on_signal(interrupt), threading.Lock(), []

    def chunk(_):
        chunks.append(first.acquire(blocking=False) and send())
        return np.zeros(1, np.float32)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        fa.save({"w": fa.from_chunks(chunk, (10**6,), max_chunk_size=1)}, tmp_path, executor=pool)
    assert len(chunks) < 10**5 and not os.listdir(tmp_path)


def test_ctrl_c_ends_a_wait_for_the_lock_of_another_saver(on_signal, monkeypatch, tmp_path):
    send, tries, flock = on_signal(interrupt), [], fcntl.flock

    def counting(*args):
        tries.append(len(tries) == 1 and send())
        flock(*args)

    with local_store.locked(tmp_path), pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(fcntl, "flock", counting)
        fa.save(ONE, tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_copy_of_a_folders_descriptor_in_a_child_does_not_keep_its_lock(tmp_path):
    code = """
        import os, signal
        copies, real = [], os.open
        def copying(path, flags, *args, **options):
            fd = real(path, flags, *args, **options)
            copies.append(os.dup(fd))  # as a fork would, at this moment
            return fd
        os.open = copying
        signal.alarm(60)
        for _ in range(2):
            fa.save({"w": np.ones(1)}, sys.argv[1])
    """
    run_python(code, tmp_path)
