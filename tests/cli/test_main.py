import os
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.cli import inspect
from tests.platforms import WINDOWS, linux_only, posix_only
from tests.signals import COMMAND, TERMINATE, signal_command
from tests.support import PATIENCE, eventually, write_safetensors

MODULE = [sys.executable, "-m", "float_array"]


@pytest.mark.slow
def test_it_runs_as_a_script_and_as_a_module_in_any_locale(run):
    fa.save({"é": np.ones(1)}, "c")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    script = shutil.which("float-array", path=sysconfig.get_path("scripts"))
    for program in [MODULE] if WINDOWS and not script else [MODULE, [script]]:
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
    assert run("inspect run@7").is_error("The newest versions are [3] in this run: " + os.getcwd())


@pytest.mark.slow
def test_a_closed_pipe_prints_no_error(run):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*MODULE, "inspect", "a"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
@linux_only("/dev/full")
def test_a_full_disk_for_the_report_is_an_error(run):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*MODULE, "diff", "a", "a"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("line", ["convert a out", "diff a a", "inspect a --stats"])
@posix_only("a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(run, line):
    import fcntl
    import pty
    import termios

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
    ("number", "word", "status"),
    [(signal.SIGINT, "interrupted", 130), (TERMINATE, "terminated", 143)],
)
def test_a_signal_ends_a_conversion_cleanly(run, number, word, status):
    # Far more than what gets written. The file is sparse, except on Windows.
    size = 1 << (30 if WINDOWS else 36)
    header = {"x": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}
    path = write_safetensors(Path("vast.safetensors"), header)
    os.truncate(path, path.stat().st_size + size)
    with subprocess.Popen(
        [*COMMAND, "convert", path, "out", "--dtype", "float16"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            eventually(lambda: any(p.stat().st_size > 999 for p in Path("out").glob(".*/*")))
            signal_command(process, number)
            assert process.communicate(timeout=PATIENCE)[1] == f"float-array: {word}\n"
        finally:
            process.kill()
    assert process.returncode == status and not Path("out").exists()
