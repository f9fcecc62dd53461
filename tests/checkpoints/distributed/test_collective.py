"""Ranks are slow to start, so one launch makes all the checks of checks.py."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import float_array as fa
from float_array.cli.main import main
from tests.support import ROOT, same_weights

pytestmark = pytest.mark.slow

NAMES = re.findall(
    r"^def check_(\w+)",
    (ROOT / "tests/checkpoints/distributed/checks.py").read_text(),
    re.MULTILINE,
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.checkpoints.distributed.checks", root]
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
    assert done.stdout.splitlines()[-1] == "[-9, -9, 0, 0]", done.stderr


def test_convert_takes_their_dcp_checkpoint_to_a_bucket_as_torch_would_cast_it(
    launch, bucket, tmp_path
):
    saved, cast = launch[0] / f"check_{NAMES[0]}", str(tmp_path / "cast.safetensors")
    dcp_to_torch_save(saved / "model", uncast := tmp_path / "joined.pt")
    save_file({name: x.bfloat16() for name, x in torch.load(uncast).items()}, cast)
    options = ["--dtype", "bfloat16", "--max-shard-size", "100"]
    assert main(["convert", str(saved / "model"), bucket, *options]) == 0
    assert len(fa.load(f"{bucket}/model-00002-of-00003.safetensors")) < len(fa.load(cast))
    assert main(["diff", bucket, cast]) == 0
    assert main(["diff", bucket, str(uncast)]) == 1

    options += ["--select", "model.*", "--rename", r"^model\.", ""]
    assert main(["convert", str(saved / "together"), f"{bucket}-b", *options]) == 0
    same_weights(fa.load(f"{bucket}-b"), fa.load(cast))
