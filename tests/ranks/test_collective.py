"""Ranks are slow to start, so one launch makes all the checks of checks.py."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

NAMES = re.findall(r"^def check_(\w+)", (ROOT / "tests/ranks/checks.py").read_text(), re.MULTILINE)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.ranks.checks", root]
    options = {"cwd": ROOT, "env": os.environ | LOOPBACK, "capture_output": True, "text": True}
    return root, subprocess.run(command, **options)


@pytest.mark.parametrize("name", NAMES)
def test_on_four_ranks(launch, name):
    root, done = launch
    errors = [json.loads(path.read_text()) for path in root.glob(f"check_{name}-*.json")]
    assert not any(errors), "\n".join(filter(None, errors))
    assert len(errors) == (2 if name == NAMES[-1] else 4), done.stderr


def test_the_ranks_that_were_not_killed_exit_cleanly(launch):
    _, done = launch
    assert done.stdout.strip() == "[-9, -9, 0, 0]", done.stderr
