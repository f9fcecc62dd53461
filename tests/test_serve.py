import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_server_answers_from_whole_versions_in_flat_memory():
    command = [sys.executable, ROOT / "examples/serve.py", "--requests", "4000", "--swaps", "60"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    answers, versions, early, late = map(int, re.findall(r"\d+", done.stdout))
    assert answers == 4000 and versions > 10
    assert late < early + 60  # the 30 later versions are 120 MiB
