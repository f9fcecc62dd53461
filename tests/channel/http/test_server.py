"""What our server answers, whom it answers, and what its followers can hold of the publisher."""

import json
import logging
import os
import pickle
import selectors
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import IncompleteRead

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from float_array.channel.http import app
from tests.channel.http.servers import MIB, ask, large, requesting, retrying
from tests.channel.samples import any_channel, check, in_memory, marked, publish, weights_of
from tests.platforms import WINDOWS, windows_only
from tests.support import PATIENCE, eventually, run_python, same_weights


@pytest.fixture(params=marked(["memory", "folder"]))
def served(request, tmp_path):
    channel = fa.Channel(tmp_path / "run" if request.param == "folder" else None)
    publish(channel, 0, pin="best")
    with channel.serve() as server:
        yield channel, server


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_fetches_and_resumes_a_version_that_safetensors_loads(served, tmp_path):
    def curl(path, *options):
        command = ["curl", "-q", "-fsS", "--noproxy", "*", *options, served[1].url + path]
        return subprocess.run(command, check=True, capture_output=True, cwd=tmp_path).stdout

    listed = json.loads(curl("/.versions.json"))
    assert (listed["versions"], listed["pins"]) == ([0], {"best": 0})
    manifest = json.loads(curl("/0/.channel.json"))
    assert manifest["id"] == listed["newest_id"]
    curl(path := f"/0/{manifest['entry']}?id={manifest['id']}", "-r", "0-999", "-o", "file")
    curl(path, "-C", "-", "-o", "file")
    same_weights(safetensors.numpy.load_file(tmp_path / "file"), weights_of(0))


def test_load_opens_a_served_version_by_its_number_or_pin_or_as_the_newest(served):
    channel, server = served
    publish(channel, 1)
    for suffix, number in {"/0": 0, "/1/": 1, "": 1, "/": 1, "/@best": 0}.items():
        same_weights(fa.load(server.url + suffix), weights_of(number))
    with pytest.raises(FileNotFoundError, match='no version or pin "worst"'):
        fa.load(f"{server.url}/@worst")
    with pytest.raises(PermissionError):
        fa.load(f"http://127.0.0.1:{server.port}")


def test_ranges_and_conditions_follow_the_http_standard(served):
    server, path = served[1], "/0/model.safetensors"
    with requesting(server, path) as response:
        content, tag = response.read(), response.getheader("ETag")
    cases = [
        ({"Range": "bytes=5-70000"}, 206, content[5:70001]),
        ({"Range": "bytes=-7"}, 206, content[-7:]),
        ({"Range": f"bytes=9-{10**18}", "If-Range": tag, "If-Match": tag}, 206, content[9:]),
        ({"Range": "bytes=9-", "If-Range": '"other"'}, 200, content),
        ({"Range": "bytes=0-1,5-6"}, 200, content),
        ({"Range": f"bytes={'9' * 5000}-"}, 200, content),
    ]
    for headers, *expected in cases:
        assert [*ask(server, path, headers=headers)] == expected
    assert ask(server, path, headers={"Range": f"bytes={len(content)}-"})[0] == 416
    assert ask(server, path, headers={"If-Match": '"other"'})[0] == 412
    assert ask(server, path, method="HEAD") == (200, b"")
    assert ask(server, f"{path}?id=other")[0] == 404


def test_a_long_poll_is_answered_when_the_list_changes_or_its_time_is_up(served):
    channel, server = served
    with requesting(server, "/.versions.json") as response:
        first, tag = response.read(), response.getheader("ETag").strip('"')
    assert ask(server, f"/.versions.json?wait=0.01&seen={tag}") == (200, first)
    assert ask(server, f"/.versions.json?wait=nan&seen={tag}")[0] == 400
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(ask, server, f"/.versions.json?wait=50&seen={tag}")
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        publish(channel, 1)
        assert json.loads(waiting.result()[1])["versions"] == [0, 1]


def test_every_request_needs_the_token_and_none_can_write(served):
    server = served[1]
    assert server.url.endswith(f"@127.0.0.1:{server.port}")
    token = server.url.split(":")[2].split("@")[0]
    wrong = ["", "Basic", "Basic Og==", "Basic é", "Bearer ", f"Bearer {token[:-1]}", token]
    for path in ("/.versions.json", "/0/.channel.json", "/0/model.safetensors", "/other"):
        assert ask(server, path, token=False)[0] == 401
    for value in wrong:
        assert ask(server, "/.versions.json", headers={"Authorization": value})[0] == 401
    for method in ("PUT", "POST", "DELETE"):
        assert ask(server, "/0/model.safetensors", method=method)[0] == 405
    with pytest.raises(PermissionError, match="Check the token"):
        fa.Channel(server.url.replace(token, "wrong")).get()


def test_only_the_published_bytes_of_a_run_are_served(tmp_path):
    publish(channel := fa.Channel(tmp_path / "run"), 0, 1)
    size = (tmp_path / "run/1/model.safetensors").stat().st_size
    (tmp_path / "run/7").mkdir()
    for path in ("private", "run/private", "run/0/private", "run/7/private"):
        (tmp_path / path).write_bytes(b"private".ljust(size))
    (tmp_path / "run/1/model.safetensors").unlink()
    (os.link if WINDOWS else os.symlink)(tmp_path / "private", tmp_path / "run/1/model.safetensors")
    paths = ["/", "/0/", "/private", "/0/private", "/7/private", "/../private", "/0/../private"]
    paths += ["/0/%2e%2e/%2e%2e/private", f"/0/{tmp_path}/private", "/0/%00", "/0/%ff", "/00/x"]
    paths += ["/0/..%5Cprivate", "/0/C:private", "/0/NUL", "/0/model.safetensors::$DATA"]
    paths += ["/0/MODEL.SAFETENSORS", "/0/model.safetensors."]
    with channel.serve() as server:
        assert {ask(server, path)[0] for path in paths} == {404}
        status, body = ask(server, "/1/model.safetensors")
        assert status == 422 and b"fails its checksum" in body
        assert fa.Channel(server.url).versions() == [0, 1]


@in_memory
def test_a_dtype_that_safetensors_lacks_is_an_error_for_the_follower_alone(tmp_path):
    with any_channel(tmp_path / "run") as channel, channel.serve() as server:
        versions = fa.Channel(server.url).follow(timeout=PATIENCE)
        channel.publish({"z": np.ones(2, np.complex128)}).result()
        with pytest.raises(fa.FormatError, match='"z" has dtype complex128'):
            next(versions)
        publish(channel, 1)
        assert check(next(versions)) == 1


@pytest.mark.parametrize("token", ["p@ss:w/o?r#d %41+\\ 秘密\n", "x" * 1024], ids=["odd", "long"])
def test_any_token_works_and_shows_in_no_repr_error_or_log(token, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    with any_channel(tmp_path / "run") as channel, channel.serve(token=token) as server:
        publish(channel, 0)
        remote, encoded = fa.Channel(server.url), server.url.split(":")[2].split("@")[0]
        check(version := remote.get())
        texts = [repr(server), repr(remote), repr(version), pickle.dumps(version).decode("latin1")]
        with socket.create_connection(("127.0.0.1", server.port)) as invalid:
            invalid.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {encoded}\r\n\r\n".encode())
            assert b" 400 " in invalid.recv(100)
    unescaped = f"http://:{token}/@127.0.0.1:{server.port}"
    for url in (server.url, unescaped):
        with pytest.raises((ConnectionError, ValueError)) as raised:
            fa.Channel(url, storage_options=retrying(0)).get()
        texts += [repr(raised.value), repr(raised.value.__context__)]
    assert not any(x in text for x in (token[:9], encoded[:9]) for text in [*texts, caplog.text])


def test_bad_arguments_are_refused_and_leave_no_server(served):
    channel, server = served
    bad = [{"token": ""}, {"token": b"x"}, {"token": "\ud800"}, {"host": ""}, {"port": 1 << 16}]
    for options in [*bad, {"ssl_context": ssl.create_default_context()}]:
        with pytest.raises(ValueError):
            channel.serve(**options)
    with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1, port {server.port}"):
        channel.serve(port=server.port)
    with pytest.raises(TypeError, match="Send its `url`"):
        pickle.dumps(server)


def test_a_server_listens_on_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    with any_channel(tmp_path / "run") as channel, channel.serve("::1") as server:
        publish(channel, 0)
        assert "@[::1]:" in server.url and check(fa.Channel(server.url).get()) == 0


def segment_count():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    found = [x for x in links if os.path.exists(x) and "memfd:" in os.readlink(x)]
    return len({x.st_ino for x in map(os.stat, found) if x.st_size > 15 * MIB})


@in_memory
def test_stalled_followers_hold_a_bounded_number_of_versions_and_never_get_mixed_bytes():
    values, before = np.zeros(16 * MIB, np.uint8), segment_count()
    with fa.Channel(keep=1) as channel, channel.serve() as server, ExitStack() as stack:
        stalled = []
        for number in range(8):
            values[:] = number
            channel.publish({"w": values}).result(PATIENCE)
            ask(server, "/.versions.json")
            stalled.append(stack.enter_context(requesting(server, f"/{number}/model.safetensors")))
        assert segment_count() - before <= 1 + app.MAX_PRUNED + 2  # with the next, and a free one
        complete = 0
        for number, response in enumerate(stalled):
            try:
                content, complete = response.read(), complete + 1
            except IncompleteRead as error:
                content = error.partial
            except ConnectionResetError:
                continue
            assert set(np.unique(np.frombuffer(content[1000::999], np.uint8))) <= {number}
        assert complete == 1 + app.MAX_PRUNED


def test_the_newest_version_in_a_list_can_be_fetched_even_if_it_is_pruned_at_once(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(app, "_PAUSE_SECONDS", PATIENCE)
    with any_channel(tmp_path, keep=1) as channel, channel.serve() as server:
        publish(channel, 0)
        listed = json.loads(ask(server, "/.versions.json")[1])
        eventually(lambda: all(x.opening.done() for x in list(server._app._open.values())))
        publish(channel, 1, 2, 3)
        assert ask(server, "/0/.channel.json")[0] == 404
        assert ask(server, f"/0/.channel.json?id={listed['newest_id']}")[0] == 200


def test_connections_that_are_silent_stalled_or_killed_are_closed(monkeypatch, tmp_path):
    for name in ("_LOGIN_SECONDS", "_STALL_SECONDS", "_PAUSE_SECONDS"):
        monkeypatch.setattr(app, name, 1.0 if WINDOWS else 0.05)
    with any_channel(tmp_path / "run") as channel, channel.serve() as server:
        channel.publish(large(0, count=24)).result()
        with requesting(server, "/0/model.safetensors"):
            pass
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as silent:
            assert silent.recv(1) == b""
        with requesting(server, "/0/model.safetensors"):
            eventually(lambda: not server._app.descriptors())


def test_connections_without_the_token_cannot_use_up_the_publishers_descriptors(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(app, "max_open_files", lambda: 8)
    with any_channel(tmp_path / "run") as channel, channel.serve() as server, ExitStack() as stack:
        publish(channel, 0)
        connect = lambda: socket.create_connection(("127.0.0.1", server.port), PATIENCE)  # noqa: E731
        silent = [stack.enter_context(connect()) for _ in range(20)]
        assert check(fa.Channel(server.url).get(timeout=PATIENCE)) == 0
        assert silent[0].recv(1) == b"" and len(server._app.descriptors()) <= 4


@pytest.mark.slow
@in_memory
def test_a_forked_child_does_not_keep_the_port_and_the_exit_does_not_hang():
    code = """
        import os
        channel = fa.Channel()
        channel.publish({"w": np.ones(3)}).result()
        server = channel.serve()
        remote = fa.Channel(server.url)
        assert remote.get().number == 0
        (wait, release), (ready, tell) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            server.close()  # it is the parent's
            assert remote.get().number == 0
            os.write(tell, b".")
            os.read(wait, 1)
            sys.exit()
        os.read(ready, 1)
        server.close()
        again = channel.serve(port=server.port)
        os.write(release, b".")
        assert os.waitpid(child, 0)[1] == 0
        assert fa.Channel(again.url).get().number == 0
    """
    environment = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(code, env=environment).stderr == ""


@windows_only("other systems have no limit on the sockets that an event loop watches")
@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_more_connections_than_select_accepts_do_not_stop_the_server(
    tmp_path, monkeypatch, caplog, tls
):
    def limited(self, readers, writers, *more):  # conda's Python has a higher limit than others
        if max(len(readers), len(writers)) > 512:
            raise ValueError("too many file descriptors in select()")
        return select(self, readers, writers, *more)

    select = selectors.SelectSelector._select
    monkeypatch.setattr(selectors.SelectSelector, "_select", limited)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if tls else None
    with fa.Channel(tmp_path).serve(ssl_context=context) as server, ExitStack() as stack:
        for _ in range(600):
            last = stack.enter_context(
                socket.create_connection(("127.0.0.1", server.port), PATIENCE)
            )
        last.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        with suppress(ConnectionError):  # a TLS server closes the connection
            last.recv(1)
        socket.create_connection(("127.0.0.1", server.port), PATIENCE).close()
        assert "closed" not in repr(server) and not caplog.records
