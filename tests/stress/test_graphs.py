import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_random_graphs_end_in_numpys_values_and_leak_nothing():
    command = [sys.executable, "-m", "stress", "graphs", "--count", "40", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "40 graphs" in done.stdout and not done.stderr
