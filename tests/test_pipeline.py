"""The example that streams frames through a thread stage and a process stage."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.platforms import WINDOWS, posix_only
from tests.support import PATIENCE, ROOT, eventually

pytestmark = pytest.mark.slow


def start(*options):
    command = [sys.executable, ROOT / "examples/pipeline.py", "--height", "216", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, **pipes, text=True, start_new_session=True)


def is_running(group):
    with suppress(ProcessLookupError):
        os.killpg(group, 0)
        return True
    return False


def clean_output(process):
    try:
        out, errors = process.communicate(timeout=3 * PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill() if WINDOWS else os.killpg(process.pid, signal.SIGKILL)
        raise
    assert (process.returncode, errors) == (0, "")
    if not WINDOWS:
        eventually(lambda: not is_running(process.pid))  # no worker is left
    return out


def test_ten_thousand_frames_pass_in_flat_memory():
    out = clean_output(start())
    peaks = [int(mib) for mib in re.findall(r"(\d+) MiB", out)]
    assert out.endswith("Finished after 10000 frames.\n")
    assert len(peaks) == 10 and peaks[-1] - peaks[1] <= 2


def test_a_timeout_stops_the_pipeline_cleanly():
    assert "Timed out after" in clean_output(start("--frames", "100000000", "--timeout", "0.3"))


@posix_only("signals a process group")
def test_ctrl_c_stops_the_pipeline_cleanly():
    process = start("--frames", "100000000")
    assert process.stdout.readline().startswith("1000 frames")
    os.killpg(process.pid, signal.SIGINT)
    assert "Interrupted after" in clean_output(process)
