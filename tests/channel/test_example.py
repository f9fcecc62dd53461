import os
import re
import signal
import subprocess
import sys

import pytest

import float_array as fa
from tests.support import ROOT, eventually, model_folder

pytestmark = pytest.mark.slow

ENGINE = ROOT / "examples/plain_engine.py"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Run the example on a tiny model with distilgpt2's vocabulary. The real one takes minutes."""
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("model")
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model_folder("distilbert/distilgpt2")).save_pretrained(folder)
    return [sys.executable, ROOT / "examples/rollouts.py", "--model", folder]


def test_a_run_with_deltas_that_is_killed_resumes_in_memory_from_its_checkpoint(command, tmp_path):
    command = [*command, "--resume", tmp_path / "state", "--every", "2"]
    first = [*command, "--place", tmp_path / "live", "--steps", "10000"]
    with subprocess.Popen(first, stdout=subprocess.PIPE, text=True, process_group=0) as run:
        try:
            lines = []
            while not all(re.search(f"follower {i}: version [1-9]", "".join(lines)) for i in "01"):
                lines.append(run.stdout.readline())
                assert lines[-1], lines
            eventually(fa.Channel(tmp_path / "state").versions)
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    sent, full = re.search(
        r"version 1: sent (\S+) of (\S+)", "".join(lines).replace(",", "")
    ).groups()
    assert 10 * int(sent) < int(full)

    done = fa.Channel(tmp_path / "state").get().number
    output = subprocess.check_output([*command, "--steps", str(done + 2)], text=True)
    assert f"going on from step {done}" in output
    assert all(f"follower {i}: version 2, same digest" in output for i in "01")


def test_a_follower_and_a_plain_engine_on_other_machines_get_the_trainers_weights(command):
    imports = re.findall(r"^(?:from|import) (\w+)", ENGINE.read_text(), re.MULTILINE)
    assert "transformers" in imports and "float_array" not in imports
    command = [command[0], ROOT / "examples/rollouts_network.py", *command[2:]]
    output = subprocess.check_output(command, text=True, timeout=300)
    for name in ("follower", "engine"):
        assert len({*re.findall(rf"^{name}: version (\d+), same digest", output, re.MULTILINE)}) > 2
    probe = ["sh", "-c", "nsenter -V && unshare -rnm ip link add hub type bridge"]
    has_namespaces = subprocess.run(probe, capture_output=True).returncode == 0
    assert f"serving at http://{'10.0.0.1' if has_namespaces else '127.0.0.1'}:" in output
