"""`hf://` through the real client, against a small fake Hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from tests.checkpoints.samples import version
from tests.checkpoints.test_folders import UNET, files_in, fill
from tests.models.adapters import by_hand, update
from tests.platforms import WINDOWS, optional, posix_only
from tests.support import model_folder, run_python, same_weights

pytestmark = pytest.mark.slow
torch = optional("torch")

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves `root/NAME/COMMIT/FILE` as the model "us/NAME".

    A file that holds only digits is answered with that HTTP status.
    """

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/models")
        path = path.replace("/datasets/us/", "/us/data-").replace("refs/pr/1", "v1")
        path += "/revision/main" * (path.count("/") == 2)
        _, _, repo, verb, revision, *inside = path.split("/")
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / repo / commit
        file, headers = folder.joinpath(*inside), {"X-Repo-Commit": commit}
        if not folder.is_dir():
            code = "RevisionNotFound" if folder.parent.is_dir() else "RepoNotFound"
            return self.reply(404, b"", {"X-Error-Code": code})
        names = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        if verb == "revision":
            info = {
                "id": f"us/{repo}",
                "sha": commit,
                "siblings": [{"rfilename": n} for n in names],
            }
            return self.reply(200, json.dumps(info).encode(), headers)
        if verb == "tree":
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.reply(200, json.dumps(listing).encode(), headers)
        if not file.is_file():
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if file.read_bytes().isdigit():
            return self.reply(int(file.read_text()), b"", headers)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, content = int(wanted[1]), file.read_bytes()
            part = content[first : int(wanted[2]) + 1]
            headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
            return self.reply(206, part, headers)
        if self.command == "GET":
            self.server.sent.append(f"{repo}/{'/'.join(inside)}")
        content = file.read_bytes()
        return self.reply(200, content, headers | {"ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.sent = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def environment(hub):
    env = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.root.parent / "cache"),
        # Most users of Windows may make no symlinks, and Wine only pretends to make them.
        "HF_HUB_DISABLE_SYMLINKS": str(WINDOWS),
    }
    return env


def test_inspect_and_a_load_by_ranges_download_nothing(hub):
    fa.save(version(1), hub.root / "shards" / COMMITS["main"], max_shard_size=128)
    fa.save({"w": np.arange(1e5)}, hub.root / "shards" / COMMITS["v1"])
    code = """
        import float_array as fa
        from float_array.cli.main import main
        assert main(["inspect", "hf://us/shards"]) == 0
        weights = fa.load("hf://us/shards@v1", download=False)
        assert weights["w"][-1].item() == 99999 and not weights.is_stale()
    """
    done = run_python(code, env=environment(hub))
    assert done.returncode == 0 and "h.3.w" in done.stdout, done.stderr
    assert not hub.sent


@pytest.mark.parametrize("no_links", sorted({WINDOWS, True}))
def test_a_damaged_file_in_the_cache_is_downloaded_again(hub, no_links):
    fa.save({"w": np.arange(9.0)}, hub.root / "one" / COMMITS["main"])
    code = """
        import os, pathlib
        assert fa.load("hf://us/one", mmap=False)["w"][-1].item() == 8
        (cached,) = pathlib.Path(os.environ["HF_HOME"]).rglob("snapshots/*/model.safetensors")
        os.truncate(cached, 100)
        assert fa.load("hf://us/one")["w"][-1].item() == 8
    """
    done = run_python(code, env=environment(hub) | {"HF_HUB_DISABLE_SYMLINKS": str(no_links)})
    assert done.returncode == 0, done.stderr
    assert hub.sent.count("one/model.safetensors") == 2


def test_an_adapter_on_the_hub_is_merged_into_a_base_on_the_hub(hub, tmp_path):
    base = {"q.weight": np.ones((4, 6), np.float32)}
    fa.save(base, hub.root / "base" / COMMITS["main"])
    (hub.root / "tuned").mkdir()
    adapter, _ = by_hand(base, folder=hub.root / "tuned" / COMMITS["v1"])
    code = """
        from float_array.cli.main import main
        assert main(["convert", "hf://us/base", "out", "--lora", "hf://us/tuned@v1"]) == 0
    """
    done = run_python(code, env=environment(hub), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(
        fa.load(tmp_path / "out")["q.weight"], 1 + update(adapter, "q"), 1e-5
    )


def test_hub_paths_fetch_no_other_weights_and_then_work_offline(hub, tmp_path):
    main, root = COMMITS["main"], hub.root
    fa.save(version(1), root / "shards" / main, max_shard_size=128)
    fa.save(version(2), root / "shards" / COMMITS["v1"])
    fa.save(version(3), root / "shards" / main / "unet" / "other.safetensors")
    (root / "shards" / main / "config.json").write_text("{}")
    (root / "shards" / main / "pytorch_model.bin").write_text("never needed")
    (folder := root / "torch" / main).mkdir(parents=True)
    shard_of = {
        name: f"pytorch_model-0000{i + 1}-of-00004.bin" for i, name in enumerate(version(4))
    }
    for name, values in version(4).items():
        torch.save({name: torch.from_numpy(values)}, folder / shard_of[name])
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    fa.save(version(5), root / "broken" / main, max_shard_size=128)
    (root / "broken" / main / "model-00002-of-00002.safetensors").unlink()
    loading = """
        import os, pytest
        for path, number in [
            ("shards", 1), ("shards/model.safetensors", 1), ("shards@v1", 2),
            ("shards/unet/other.safetensors", 3), ("torch/", 4),
        ]:
            assert [int(x[0]) for x in fa.load("hf://us/" + path).values()] == [
                100 * number + i for i in range(4)
            ], path
    """
    online = """
        assert int(fa.load("hf://us/shards/unet")["h.0.w"][0]) == 300
        fa.save({}, sys.argv[1], side_files_from="hf://us/shards")
        assert sorted(os.listdir(sys.argv[1])) == ["config.json", "model.safetensors"]
        for path in ("absent", "shards@absent", "shards/absent.pt"):
            with pytest.raises(FileNotFoundError, match="hf://us/" + path):
                fa.load("hf://us/" + path)
        with pytest.raises(fa.FormatError, match="00002-of-00002.safetensors.*missing"):
            fa.load("hf://us/broken")
    """
    env = environment(hub)
    run_python(loading + online, tmp_path / "out", env=env)
    assert "shards/pytorch_model.bin" not in hub.sent
    assert len(hub.sent) == len(set(hub.sent))
    offline = """
        from float_array.cli.main import main
        assert main(["convert", "hf://us/shards", sys.argv[1]]) == 0
    """
    run_python(loading + offline, tmp_path / "out.npz", env=env | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.slow
def test_hub_names_resolve_and_only_a_404_means_not_found(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main, model = COMMITS["main"], {"model.safetensors": 1, "config.json": {}}
    pipeline = {"model_index.json": {"unet": ["a", "b"]}, f"unet/{UNET}": 1, "LICENSE": ""}
    for folder in (f"pull/{COMMITS['v1']}", f"data-set/{main}", f"dot/{main}/v1.5"):
        fill(hub.root / folder, model)
    fill(hub.root / "pipe" / main, pipeline)
    for repo, name in ("weights", "model.safetensors"), ("words", "tokenizer.json"):
        fill(hub.root / repo / main, model | {"pytorch_model.bin": 2})
        (hub.root / repo / main / name).write_text("403")
    code = """
        import pytest
        from float_array.cli.main import main
        names = ["us/pull@refs/pr/1", "datasets/us/set", "models/us/dot/v1.5", "us/pipe"]
        for i, name in enumerate(names):
            assert main(["convert", f"hf://{name}", str(i)]) == 0
        with pytest.raises(ConnectionError, match="model.safetensors.*403"):
            fa.load("hf://us/weights")
        with pytest.raises(ConnectionError, match="tokenizer.json.*403"):
            fa.save({}, "out", side_files_from="hf://us/words")
        with pytest.raises(FileNotFoundError, match='pipeline.*"unet"'):
            fa.load("hf://us/pipe")
    """
    run_python(code, env=environment(hub))
    assert [files_in(tmp_path / str(i)) for i in range(4)] == [{*model}] * 3 + [{*pipeline}]
    assert "weights/pytorch_model.bin" not in hub.sent


@pytest.mark.parametrize(
    "path", ["hf://", "hf://datasets/us", "hf://gpt2", "hf://a/b/../c", "hf://a//b"]
)
def test_a_hub_path_that_names_no_model_says_how_to_write_one(path):
    with pytest.raises(fa.FormatError, match="Write hf://owner/name"):
        fa.load(path)


def test_the_hub_cannot_be_saved_to():
    with pytest.raises(fa.FormatError, match="can only be read"):
        fa.save({"a": np.ones(1)}, "hf://us/model")


@posix_only("the models in the cache of the Hub")
def test_a_real_model_loads_as_the_safetensors_package_loads_it():
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    expected = safetensors.numpy.load_file(model_folder(repo) / "model.safetensors")
    same_weights(fa.load(f"hf://{repo}"), expected)
