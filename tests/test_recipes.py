"""The code in docs/recipes.md does what that page says, when it is run exactly as shown."""

import contextlib
import http.client
import importlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.support import PATIENCE, ROOT, eventually, run_python

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/recipes.md").read_text()


def section(heading):
    (text,) = [part for part in PAGE.split("\n## ") if part.startswith(heading)]
    return text


def code(heading, language="py"):
    """Return the first code block in `language` under the heading that starts with `heading`."""
    return re.search(rf"```{language}\n(.*?)```", section(heading), re.DOTALL)[1]


def save_llama(folder, seed=0, tied=True):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=tied,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text("{}")
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def same_logits(a, b):
    import torch

    ids = torch.arange(16)[None]
    return torch.equal(a(ids).logits, b(ids).logits)


@pytest.mark.parametrize("head", ["tied and omitted", "tied and stored", "untied"])
def test_a_llama_from_a_bucket_gives_the_same_logits(head, server, tmp_path, monkeypatch):
    expected = save_llama(tmp_path, tied=head != "untied")
    weights = expected.state_dict() if head == "tied and stored" else fa.load(tmp_path)
    fa.save(weights, "s3://bucket/llama", side_files_from=tmp_path, max_shard_size="20kB")
    to_torch, tensors, names = fa.to_torch, {}, {}
    monkeypatch.setattr(fa, "to_torch", lambda x: tensors.update(to_torch(x)) or dict(tensors))

    exec(code("Load a model"), names)

    model = names["model"]
    assert same_logits(model, expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "untied")
    for name, parameter in model.named_parameters():
        assert parameter.data_ptr() == tensors[name].data_ptr(), f"{name} was copied"


def test_a_model_copied_from_a_bucket_has_its_side_files(server, tmp_path):
    save_llama(source := tmp_path / "source")
    fa.save(fa.load(source), "s3://bucket/llama", side_files_from=source)
    program, *arguments = shlex.split(code("Load a model", "sh"))
    subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=tmp_path, check=True)
    assert sorted(os.listdir(tmp_path / "llama")) == sorted(os.listdir(source))


@contextlib.contextmanager
def serving(command, folder):
    """Run a web server's command on a free loopback port, and yield that port."""
    log = folder / "server.log"
    settings = {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder), "OPENBLAS_NUM_THREADS": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *shlex.split(command.replace("8000", "0"))],
            cwd=folder,
            env=os.environ | settings,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())

    try:
        eventually(address)
        yield int(address()[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the server and its workers
        process.wait()


def ask(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
        try:
            connection.request("GET", "/nearest/7")
        except ConnectionRefusedError:  # uvicorn listens only once a worker has started
            return None
        return json.load(connection.getresponse())


def memory_of(pid, field):
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(rf"^{field}: +(\d+)", text, re.MULTILINE)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory use from /proc")
@pytest.mark.parametrize(
    "command", code("Share one", "sh").splitlines(), ids=lambda c: c.split()[0]
)
def test_web_server_workers_share_one_copy_of_the_weights(command, tmp_path):
    table = np.ones((65536, 1024), np.float32)  # 256 MiB, much more than a worker's other memory
    table[[7, 9]] = [[2], [3]]
    fa.save({"embed": table}, tmp_path / "model.safetensors")
    (tmp_path / "app.py").write_text(code("Share one"))
    workers = set()

    with serving(command, tmp_path) as port, ThreadPoolExecutor(6) as clients:

        def every_worker_has_answered():
            for answer in filter(None, clients.map(ask, [port] * 6)):
                assert answer["nearest"][:2] == [9, 7]
                workers.add(answer["worker"])
            return len(workers) == 3

        eventually(every_worker_has_answered)
        assert all(memory_of(pid, "Rss") > table.nbytes for pid in workers)
        assert sum(memory_of(pid, "Pss") for pid in workers) < 1.75 * table.nbytes


def test_a_function_with_no_source_file_runs_on_a_pool_and_can_be_redefined():
    """Like a notebook, `python -c` has a `__main__` module that workers cannot import."""
    another_cell = """
def layer(weights, x):
    return x * ("memfd:" in open("/proc/self/maps").read())

print(fa.submit(layer, weights, batch, returns=batch, executor=pool).data().mean())
"""
    first, second = map(float, run_python(code("Run notebook") + another_cell).stdout.split())
    assert first == pytest.approx(np.tanh(1))
    assert second == 1, "the new function did not run, or the weights were not in shared memory"


def test_a_merged_folder_is_a_complete_model(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    expected, other = save_llama(tmp_path / "chat", 0), save_llama(tmp_path / "code", 1)
    for mine, theirs in zip(expected.parameters(), other.parameters(), strict=True):
        mine.data.copy_((mine.float() + theirs.float()) / 2)

    exec(code("Hand a model"), {})

    assert sorted(os.listdir("merged")) == sorted(os.listdir("chat"))
    assert same_logits(transformers.AutoModelForCausalLM.from_pretrained("merged"), expected)


ROWS = re.findall(r"^\| .+? \| (`.+`) \| (yes|no) \|$", section("Which libraries"), re.MULTILINE)
CALLS = [(call, answer) for calls, answer in ROWS for call in re.findall("`(.+?)`", calls)]
MODULES = (
    "cffi h5py hashlib jax numba onnx pandas PIL.Image pyarrow safetensors.numpy scipy.special "
    "sklearn.preprocessing torch xarray zarr"
)


def evaluate(call, x):
    names = {"np": np, "x": x, "file": io.BytesIO()}
    for module in MODULES.split():
        if (package := module.partition(".")[0]) in call:
            importlib.import_module(module)
            names[package] = sys.modules[package]
    if "axes" in call:
        from matplotlib.figure import Figure

        names["axes"] = Figure().subplots()
    return eval(call, names)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(("call", "needs_data"), CALLS, ids=[call for call, _ in CALLS])
def test_a_library_needs_data_only_if_its_row_says_so(call, needs_data):
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    for x in (
        fa.FloatBuffer(values),
        fa.submit(np.copy, values, returns=values),
        fa.chunked(values),
    ):
        evaluate(call, x.data() if needs_data == "yes" else x)
        if needs_data == "yes":
            with pytest.raises(Exception):  # noqa: B017, since each library has a different error
                evaluate(call, x)


def test_every_row_of_the_table_of_libraries_was_found():
    assert len(ROWS) == section("Which libraries").count("\n| ") - 1 > 15
