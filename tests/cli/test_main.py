import fcntl
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.cli import inspect
from tests.support import PATIENCE, eventually, write_safetensors

MODULE = [sys.executable, "-m", "float_array"]


@pytest.mark.slow
def test_it_runs_as_a_script_and_as_a_module_in_any_locale(run):
    fa.save({"é": np.ones(1)}, "c")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    for program in (MODULE, [Path(sys.executable).with_name("float-array")]):
        done = subprocess.run([*program, "diff", "a", "c"], capture_output=True, env=ascii_only)
        assert (done.returncode, done.stderr) == (1, b"") and rb"\xe9" in done.stdout


@pytest.mark.parametrize("command", ["", "inspect", "diff", "convert", "merge"])
def test_each_command_has_help_and_refuses_missing_arguments(run, capsys, command):
    assert run(command).is_error("required", "--help")
    with pytest.raises(SystemExit, match="0"):
        run(f"{command} --help")
    assert f"usage: float-array {command}" in capsys.readouterr().out


def test_a_warning_and_an_unforeseen_error_are_a_line_each(run, monkeypatch):
    def load(path):
        warnings.warn("skipped\nsomething", stacklevel=1)
        raise KeyError("odd")

    monkeypatch.setattr(inspect, "load_parts", load)
    lines = "float-array: warning: skipped; something\nfloat-array: error: KeyError 'odd'\n"
    assert run("inspect a") == (2, "", lines)


@pytest.mark.parametrize("cause", ["No such file", "Cannot log in"])
def test_an_os_error_is_its_cause_and_its_path_whatever_its_last_word(run, monkeypatch, cause):
    def load(path):
        raise OSError(2, cause, path)

    monkeypatch.setattr(inspect, "load_parts", load)
    assert run("inspect a") == (2, "", f"float-array: error: {cause}: a\n")


def test_an_error_about_a_folder_is_a_whole_sentence_before_its_path(run):
    os.mkdir("empty")
    assert run("inspect empty").is_error("other checkpoint in this folder: empty")
    with fa.Channel("run") as channel:
        channel.publish({"w": np.ones(1)}, version=3)
    assert run("inspect run@7").is_error("The newest versions are [3] in this run: /")


@pytest.mark.slow
def test_a_closed_pipe_prints_no_error(run):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*MODULE, "inspect", "a"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_a_full_disk_for_the_report_is_an_error(run):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*MODULE, "diff", "a", "a"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("line", ["convert a out", "diff a a", "inspect a --stats"])
def test_a_terminal_gets_a_progress_bar(run, line):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([*MODULE, *line.split()], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # raised at the end of the output
        while part := os.read(ours, 4096):
            shown += part
    os.close(ours)
    assert b"100%" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")]
)
def test_a_signal_ends_a_conversion_cleanly(run, number, word):
    size = 1 << 36  # a sparse file, far larger than what gets written
    header = {"x": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}
    path = write_safetensors(Path("vast.safetensors"), header)
    os.truncate(path, path.stat().st_size + size)
    with subprocess.Popen(
        [*MODULE, "convert", path, "out", "--dtype", "float16"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as process:
        try:
            eventually(lambda: any(p.stat().st_size > 999 for p in Path("out").glob(".*/*")))
            process.send_signal(number)
            assert process.communicate(timeout=PATIENCE)[1] == f"float-array: {word}\n"
        finally:
            process.kill()
    assert process.returncode == 128 + number and not Path("out").exists()
