"""How a follower reaches its server, and what it does with a server that misbehaves."""

import io
import json
import pickle
import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest

import float_array as fa
from float_array.channel.http import client, store
from float_array.checkpoints.runs import read_manifest
from float_array.checkpoints.version_list import VersionList
from float_array.storage.checksums import Checksummed
from float_array.storage.file import MemoryFile
from float_array.storage.registry import locate
from float_array.storage.remote.errors import Transient
from float_array.storage.writable import CopyWriter
from tests.channel.http.servers import Ranged, retrying, static
from tests.channel.samples import check, publish


@pytest.fixture
def run(tmp_path):
    publish(fa.Channel(tmp_path / "run"), 0)
    return tmp_path / "run"


def with_token(url):
    return url.replace("//", "//:sesame@")


def test_the_token_follows_a_redirect_only_on_the_same_server(run):
    with static(run, Ranged) as other:

        def redirect(request):
            path = request.path.removeprefix("/moved")
            location = f"/moved{path}" if path == request.path else other.url + path
            logins.append(request.headers.get("Authorization"))
            return request.reply(307, Location=location)

        logins = []
        with static(run, Ranged, redirect) as first:
            assert check(fa.Channel(with_token(first.url)).get()) == 0
    assert set(logins) == {"Basic OnNlc2FtZQ=="}
    assert other.requests and not any("Authorization" in x.headers for x in other.requests)


@pytest.mark.parametrize("location", ["/again", "file:///nothing", "http://[", "http://:80/"])
def test_a_redirect_in_a_circle_or_to_no_web_server_is_refused(run, location):
    with static(run, Ranged, lambda request: request.reply(302, Location=location)) as server:
        with pytest.raises(OSError, match="was redirected"):
            fa.Channel(server.url).get()
        assert len(server.requests) <= 6


def test_a_servers_message_is_shown_as_text_and_without_the_token(run):
    def echo(request):
        text = f"\x1b[2J sesame {request.headers['Authorization']} {request.path}"
        return request.reply(403, text.encode(), Content_Type="text/plain")

    with static(run, Ranged, echo) as server, pytest.raises(PermissionError) as raised:
        fa.Channel(with_token(server.url) + "?signature=opens").get()
    assert "[2J" in str(raised.value)
    assert not any(x in str(raised.value) for x in ("\x1b", "sesame", "OnNlc2FtZQ", "opens"))


def test_a_proxy_in_the_environment_is_used_except_for_this_machine(run, monkeypatch):
    def forward(request):
        seen.append((request.path, request.headers["Proxy-Authorization"]))
        request.path = request.path.removeprefix("http://trainer.invalid:7000")

    seen, resolve = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    with static(run, Ranged, forward) as proxy, static(run, Ranged) as direct:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//a:b@"))
        monkeypatch.setenv("no_proxy", "near.invalid")
        for host in ("127.0.0.1", "localhost", "near.invalid"):
            assert check(fa.Channel(f"http://{host}:{direct.server_port}").get()) == 0
        assert not seen
        assert check(fa.Channel("http://trainer.invalid:7000").get()) == 0
    assert all(x.startswith("http://trainer.invalid:7000/") for x, _ in seen)
    assert {login for _, login in seen} == {"Basic YTpi"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_works_with_a_trusted_certificate_and_only_then(run, tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
    command += " -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with fa.Channel(run).serve(ssl_context=context) as server:
        assert server.url.startswith("https://")
        with pytest.raises(ConnectionError, match=r"certificate .* is not trusted"):
            fa.Channel(server.url).get()
        remote = fa.Channel(server.url, storage_options={"ca_file": tmp_path / "cert"})
        assert check(remote.get()) == check(pickle.loads(pickle.dumps(remote)).get()) == 0
        options = {"ssl_context": ssl.create_default_context(cafile=tmp_path / "cert")}
        remote = fa.Channel(server.url, storage_options=options)
        assert check(remote.get()) == 0
        with pytest.raises(TypeError, match="ca_file"):
            pickle.dumps(remote)


@pytest.mark.parametrize("name", [".versions.json", ".channel.json"])
def test_an_endless_list_or_manifest_is_refused_at_its_limit(run, name, monkeypatch):
    def endless(request):
        if name in request.path:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                request.wfile.write(b" " * 65536)

    monkeypatch.setattr(store, "MAX_HEADER_BYTES", 1 << 20)
    with static(run, Ranged, endless) as server, pytest.raises(fa.FormatError, match="over the"):
        fa.Channel(server.url).get()


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (b"SSH-2.0\r\n\r\n", ConnectionError, "not valid HTTP"),
        (b"HTTP/1.1 503 Busy\r\n\r\n", ConnectionError, "answered 503"),
        (b"HTTP/1.1 200 OK\r\n\r\nshort", ConnectionError, "ended early"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nshort", fa.FormatError, "truncated"),
        (b"HTTP/1.1 206 OK\r\nContent-Range: bytes 1-2/*\r\n\r\nab", OSError, "other bytes"),
        (b"HTTP/1.1 404 Gone\r\n\r\n", fa.FormatError, "is missing"),
    ],
)
def test_a_wrong_reply_for_the_weights_gives_an_error_that_says_so(run, reply, error, words):
    def answer(request):
        if "safetensors" in request.path:
            request.close_connection = True
            return request.wfile.write(reply)

    with static(run, Ranged, answer) as server, pytest.raises(error, match=words):
        fa.Channel(server.url, storage_options=retrying(0)).get()


@pytest.mark.parametrize(
    "header", [b"", b"Content-Length: 9\r\n", b"Transfer-Encoding: chunked\r\n"]
)
def test_a_reply_that_is_cut_at_any_byte_is_a_temporary_failure(run, header):
    body = b'9\r\n{"a": 12}\r\n0' if b"chunked" in header else b'{"a": 12}'
    whole = b"HTTP/1.0 200 OK\r\n" + header + b"\r\n" + body + b"\r\n\r\n" * (body[:1] == b"9")
    length = 0
    with static(run, intercept=lambda request: request.wfile.write(whole[:length]) + 1) as server:
        session = client.Session(client.Client(server.url, {}))
        for length in range(whole.index(body) + len(body) - 1):  # noqa: B007
            with pytest.raises(Transient):
                session.read("x", {}, 100)
        length = len(whole)
        assert session.read("x", {}, 100) == b'{"a": 12}'


def test_a_pickle_from_a_server_is_never_parsed(run):
    content = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."  # torch's legacy format
    (run / "0/model.safetensors").write_bytes(content)
    (checked := Checksummed(CopyWriter(MemoryFile(content)))).write(io.BytesIO(), id)
    manifest = read_manifest(locate(run / "0"))._replace(
        files={"model.safetensors": len(content)},
        checksums={"model.safetensors": checked.checksums.to_json()},
    )
    (run / "0/.channel.json").write_bytes(manifest.encoded())
    with static(run) as server, pytest.raises(fa.FormatError, match="in the torch format"):
        fa.Channel(server.url).get()


def test_a_version_list_is_read_back_or_refused():
    rng = np.random.default_rng(0)
    listed = VersionList(np.unique(rng.integers(1 << 62, size=9)).tolist(), "id", {"ä": 1}, True)
    assert VersionList.parse(listed.encoded(), "x") == listed
    fields = json.loads(listed.encoded())
    changes = [{"versions": x} for x in ([2, 1], [1, 1], [-1], [True], {}, "", None, [1 << 63])]
    changes += [{"pins": {"a": "1"}}, {"pins": []}, {"newest_id": 5}, {"closed": 0}]
    for content in [*(json.dumps(fields | x) for x in changes), "<html>", "[" * 100_000, "[]"]:
        with pytest.raises(fa.FormatError, match="x is damaged"):
            VersionList.parse(content.encode(), "x")
    with pytest.raises(fa.FormatError, match="Upgrade"):
        VersionList.parse(b'{"format": 2}', "x")


def test_idle_connections_are_reused_and_closed_with_the_channel(run, monkeypatch):
    created, create = [], client.Client.new_connection
    record = lambda *args: created.append(create(*args)) or created[-1]  # noqa: E731
    monkeypatch.setattr(client.Client, "new_connection", record)
    with fa.Channel(run).serve() as server:
        with fa.Channel(server.url) as remote:
            assert [check(remote.get()) for _ in range(5)] == [0] * 5
        assert len(created) == 1 and created[0].sock is None
