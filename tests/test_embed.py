import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from examples import embed
from tests.support import ROOT, model_folder

pytestmark = pytest.mark.slow


def run(*args):
    command = [sys.executable, ROOT / "examples/embed.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_embeddings_are_those_of_transformers():
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = model_folder(embed.MODEL)
    texts = [*embed.PASSAGES.splitlines()[:6], "Straße, café, 東京", "far too long " * 200]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ours = embed.Model(str(folder)).start(texts, pool).data()

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(**tokens).last_hidden_state
    theirs = torch.nn.functional.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-4)


def test_the_demo_finds_the_passage_and_its_workers_hold_no_copy_of_the_weights():
    output = run().stdout
    assert "map the same file" in output.splitlines()[1]
    weights = int(re.search(r"weights: (\d+) MiB", output)[1])
    private = [int(mib) for mib in re.findall(r"(\d+) MiB private", output)]
    assert private and max(private) < weights / 2


def test_the_demo_searches_a_file_saved_on_windows(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_bytes("\ufeffThe café opens at nine.\r\n\r\nMy dog barks.\r\n".encode())
    lines = run("when can I get coffee", "--file", notes).stdout.splitlines()
    assert "of 2 passages" in lines[0] and lines[1].endswith("  The café opens at nine.")
    assert "missing.txt" in run("--file", tmp_path / "missing.txt").stderr
