"""`float-array serve`, and `float-array mirror` with a server as its source."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import float_array as fa
from tests.channel.samples import check, publish, weights_of
from tests.platforms import WINDOWS, linux_only
from tests.signals import COMMAND, TERMINATE, signal_command
from tests.support import PATIENCE, same_weights

TOKEN = "made/up@token"
IN_URL = "made%2Fup%40token"


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("FLOAT_ARRAY_TOKEN", raising=False)


@contextmanager
def started(*arguments):
    command, pipe = [*COMMAND, *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def remaining_output(process):
    """Return the rest of a process's output, except for a warning about unbuilt kernels."""
    lines = "".join(process.communicate(timeout=PATIENCE)).splitlines()
    return [line for line in lines if "kernels" not in line]


@pytest.mark.slow
def test_serve_prints_a_url_with_a_random_token_and_both_commands_stop_on_a_signal(run):
    publish(channel := fa.Channel("run", deltas=True), 0)
    with started("serve", "run") as server:
        url = server.stdout.readline().strip()
        assert url.startswith("http://:") and "@127.0.0.1:" in url
        with started("mirror", url, "copy") as mirror:
            assert mirror.stdout.readline() == "version 0\n"
            publish(channel, 1, pin="best")
            assert mirror.stdout.readline() == 'version 1, pinned as "best"\n'
            signal_command(mirror, TERMINATE)
            assert remaining_output(mirror) == ["float-array: terminated"]
        signal_command(server, signal.SIGINT)
        assert remaining_output(server) == ["float-array: interrupted"]
    assert (server.returncode, mirror.returncode) == (130, 143)
    same_weights(fa.load("copy/latest"), weights_of(1))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_over_tls_a_token_in_the_environment_serves_both_sides_and_is_not_shown(run, monkeypatch):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(request.split(), check=True, capture_output=True)
    monkeypatch.setenv("FLOAT_ARRAY_TOKEN", TOKEN)
    publish(fa.Channel("run"), 0)
    with started("serve", "run", "--cert", "cert.pem", "--key", "key.pem") as server:
        url = server.stdout.readline().strip()
        assert url.startswith("https://127.0.0.1:")
        assert run(f"mirror {url} copy --once").is_error("certificate")
        assert run(f"mirror {url} copy --once --ca-file cert.pem") == (0, "version 0\n", "")
        monkeypatch.setenv("FLOAT_ARRAY_TOKEN", "another-token")
        refused = run(f"mirror {url} copy --ca-file cert.pem")
        assert refused.is_error("token") and "another" not in refused.err
        signal_command(server, TERMINATE)
        assert remaining_output(server) == ["float-array: terminated"]


@linux_only("a channel in memory")
def test_a_mirror_of_a_channel_in_memory_has_its_pins_and_not_its_token_and_ends_with_it(run):
    channel = fa.Channel(keep=1)
    with channel.serve(token=TOKEN) as server:
        publish(channel, 0, pin="best"), publish(channel, 1, 2)
        channel.close()
        assert run(f"mirror {server.url} copy --side-files-from a").status == 0
    copy = fa.Channel("copy")
    assert copy.versions() == [0, 2] and check(copy.get("best")) == 0 and check(copy.get()) == 2
    assert Path("copy/latest/vocab.txt").read_text() == "word"
    assert not any(b"made" in x.read_bytes() for x in Path("copy").rglob("*") if x.is_file())


@contextmanager
def static_server(paths):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=os.getcwd())) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_through_a_stock_static_server_a_mirror_that_keeps_up_fetches_only_deltas(run):
    channel, paths = fa.Channel("run", deltas=True), []
    with static_server(paths) as url:
        for numbers in ([0], [1], [2, 3, 4]):
            publish(channel, *numbers, side_files_from="a")
            paths.clear()
            assert run(f"mirror {url}/run copy --once").status == 0
            same_weights(fa.load("copy/latest"), weights_of(numbers[-1]))
            assert any("safetensors" in path for path in paths) == (numbers == [0])
        channel.rollback(3)
        assert run(f"mirror {url}/run copy --once").status == 0
        assert "no version to mirror" in run(f"mirror {url}/absent other --once").err
    latest = Path("copy/.latest").read_text().strip() if WINDOWS else os.readlink("copy/latest")
    assert latest == "3" and Path("copy/3/vocab.txt").exists()


@pytest.mark.parametrize(
    "line",
    [
        "mirror a b URL",
        "mirror a b --keep URL",
        "mirror a b --keep=URL",
        "mirror a b --token made-up",
        "mirror a b --token=made-up",
        "mirror a b https://127.0.0.1:1/run?signature=made-up",
        "miror URL b",
        "URL",
        "mirror a URL",
        "mirror :made-up@127.0.0.1:1 b",
        "mirror a :made-up@127.0.0.1:1",
        "mirror htp://:made-up@127.0.0.1:1 b",
        "mirror http:/:made-up@127.0.0.1:1 b",
        "mirror http://:made/up@127.0.0.1:1 b",
        "mirror a b http://:made\\up@127.0.0.1:1 --once",
        "serve a --port URL",
        "serve a --host URL",
    ],
)
def test_a_mistake_on_the_command_line_does_not_show_the_token(run, line):
    outcome = run(line.replace("URL", f"http://:{IN_URL}@127.0.0.1:1"))
    assert outcome.is_error() and "made" not in outcome.err
    assert sorted(os.listdir()) == ["a", "b.safetensors"]


def test_bad_options_are_explained(run):
    assert run("mirror a b --keep 0").is_error("positive number")
    assert run("mirror a b --ca-file a").is_error("https://")
    assert run("mirror a b --once").is_error("no version to mirror")
    assert run("serve a --port 70000").is_error("65535")
    assert run("serve a --key a/vocab.txt").is_error("--cert")
    assert run("serve a --cert a/vocab.txt").is_error("a/vocab.txt", "PEM")
