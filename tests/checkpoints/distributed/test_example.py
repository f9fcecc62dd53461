import os
import re
import subprocess
import sys

import pytest
import torch

from tests.checkpoints.distributed.test_collective import LOOPBACK
from tests.support import ROOT

pytestmark = pytest.mark.slow


def losses(ranks, *arguments):
    launch = (
        f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    )
    command = [sys.executable, *launch.split(), ROOT / "examples/fsdp.py", *arguments]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "out= fills only tensors" not in done.stderr
    return {int(step): float(x) for step, x in re.findall(r"step (\d+): loss (.+)", done.stdout)}


def test_two_ranks_save_three_resume_with_the_same_losses_and_transformers_loads_it(tmp_path):
    from transformers import AutoModelForCausalLM

    from examples import fsdp

    first = losses(2, tmp_path)
    assert list(first) == [1, 2, 3, 4, 5, 6] and first[6] < first[1] - 0.5
    resumed = losses(3, tmp_path, "--resume", "3")
    assert resumed == pytest.approx({step: first[step] for step in (4, 5, 6)}, abs=2e-5)

    model, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "step-3", output_loading_info=True
    )
    assert not any(info.values())
    with torch.no_grad():
        loss = model(input_ids=fsdp.batch(4), labels=fsdp.batch(4)).loss
    assert float(loss) == pytest.approx(first[4], abs=2e-5)
