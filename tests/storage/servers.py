"""An S3 server (moto) on loopback, behind a proxy that adds delay and faults and counts requests.

Both run in a separate process, so that they add no memory or threads to the process under test.

To test a Python that has no moto, as under Wine, run `python -P tests/storage/servers.py COMMAND`.
That starts a server, and runs the command with the server's port in an environment variable.
"""

import http.client
import json
import logging
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

KEY, SECRET = "made-up-key", "made-up-secret"
_PORT_VARIABLE = "FLOAT_ARRAY_TESTS_S3_PORT"


class Server:
    """Starts and controls the server. `options` are the `storage_options` that connect to it.

    With `quick_reads`, plain reads and listings are answered straight from moto's objects, because
    moto's web layer takes milliseconds for each. Writes always go through it.
    """

    def __init__(self, quick_reads=False):
        self._process = None
        if not (port := os.environ.get(_PORT_VARIABLE)):
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={k: v for k, v in os.environ.items() if not k.startswith("AWS_")},
            )
            port = self._process.stdout.readline()
        self.port = int(port)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": "us-east-1",
        }
        self.environment = {f"AWS_{name.upper()}": value for name, value in self.options.items()}
        self.set()
        self.ask("PUT", "/bucket")
        self.ask("POST", "/_quick", json.dumps(quick_reads))
        self.clear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process is not None:
            self._process.communicate()

    def ask(self, method, path, body=None):
        """Send one HTTP request to the server, and return the body of the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, body, {"Content-Type": "application/octet-stream"})
            return connection.getresponse().read()
        finally:
            connection.close()

    def set(self, delay=0.0, faults=()):
        """Set the delay and the faults, and return the requests that arrived since the last call.

        A fault is a pattern for "METHOD path range", an action, and how many times to apply it. An
        action is a status, "STATUS Code message", "reset", "lost" (the reply is lost), "short",
        "stall", "no ranges", "no tag", "weak tag", "no validator", "no length", or a path to
        redirect to.
        """
        return json.loads(self.ask("POST", "/_set", json.dumps([delay, faults])))

    def requests(self):
        """Return the requests since the last call, and clear the delay and the faults.

        Each request is a dict with its "line", the "bytes" in its reply, and its "depth", which is
        the number of sequential round trips up to and including the request.
        """
        return self.set()

    def clear(self):
        """Delete all objects and uploads. A listing takes longer the more the bucket holds."""
        self.ask("POST", "/_clear")

    def delete_under(self, url):
        """Delete the objects in a folder, to free their memory."""
        listing = self.ask("GET", f"/bucket?list-type=2&prefix={url.removeprefix('s3://bucket/')}/")
        for key in re.findall(r"<Key>(.*?)</Key>", listing.decode()):
            self.ask("DELETE", f"/bucket/{key}")

    def open_uploads(self):
        return re.findall(r"<Key>(.*?)</Key>", self.ask("GET", "/bucket?uploads").decode())


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    lock = threading.Lock()
    delay, faults, log, depth = 0.0, (), [], 0

    def log_message(self, *_):
        pass

    def answer(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError("The client is gone.")
        if self.path == "/_set":
            log, _Proxy.log, _Proxy.depth = _Proxy.log, [], 0
            _Proxy.delay, _Proxy.faults = json.loads(body)
            return self.reply(200, {}, json.dumps(log).encode())
        if self.path == "/_quick":
            self.server.quick_reads = json.loads(body)
            return self.reply(200, {}, b"")
        if self.path == "/_clear":
            self.server.clear()
            return self.reply(200, {}, b"")
        line, fault = f"{self.command} {self.path} {self.headers.get('Range', '')}", None
        with self.lock:
            self.log.append(entry := {"line": line, "bytes": 0, "depth": self.depth + 1})
            entry["agent"], entry["token"] = map(
                self.headers.get, ("User-Agent", "X-Amz-Security-Token")
            )
            for rule in self.faults:
                if fault is None and rule[2] and re.search(rule[0], line):
                    fault, rule[2] = rule[1], rule[2] - 1
        time.sleep(self.delay)
        if isinstance(fault, int):
            return self.reply(fault, {}, b"<Error><Code>Fault</Code></Error>")
        if fault and (error := re.fullmatch(r"(\d+) (\w+) ?(.*)", fault)):
            text = f"<Error><Code>{error[2]}</Code><Message>{error[3]}</Message></Error>"
            return self.reply(int(error[1]), {}, text.encode())
        if fault and fault.startswith("/"):
            return self.reply(302, {"Location": fault}, b"")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionError
        if fault in ("no ranges", "no length"):
            del self.headers["Range"]
        status, headers, content = self.server.forward(self.command, self.path, self.headers, body)
        if fault in ("no tag", "weak tag") and (tag := headers.pop("etag", None)):
            headers |= {"etag": f"W/{tag}"} if fault == "weak tag" else {}
        if fault == "lost":
            return self.reply(500, {}, b"<Error><Code>InternalError</Code></Error>")
        if fault == "no validator":
            headers = {k: x for k, x in headers.items() if k not in ("etag", "last-modified")}
        if fault == "no length" and status == 200:
            self.close_connection = True
            return self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + content)
        with self.lock:
            entry["bytes"], _Proxy.depth = len(content), max(self.depth, entry["depth"])
        self.reply(status, headers, content, fault in ("short", "stall"))
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        self.close_connection |= fault in ("short", "stall")

    def reply(self, status, headers, content, half=False):
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if half else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class _ProxyServer(ThreadingHTTPServer):
    request_queue_size = 256
    quick_reads = False

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        super().__init__(("127.0.0.1", 0), _Proxy)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._backend = s3_backends["123456789012"]["aws"]
        self._buckets = self._backend.buckets

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)

    def clear(self):
        with self._lock:
            self._buckets["bucket"].keys.clear()
            self._buckets["bucket"].multiparts.clear()

    def forward(self, method, path, headers, body):
        """Pass a request to moto under a lock, because moto's writes are not atomic."""
        sent = {name.title(): value for name, value in headers.items()}
        sent.setdefault("Authorization", "anyone")  # so that the bucket is a web site too
        wanted = method == "GET" and re.fullmatch(r"bytes=(\d+)-(\d+)", sent.get("Range", ""))
        with self._lock:
            if wanted and (answer := self._range(path, sent, *map(int, wanted.groups()))):
                return answer
            if method == "GET" and self.quick_reads and (answer := self._quick_read(path, sent)):
                return answer
            got = self._moto.test_client().open(path, method=method, headers=sent, data=body)
            return got.status_code, {k.lower(): v for k, v in got.headers.items()}, got.data

    def _quick_read(self, path, sent):
        """Answer a listing of one page, or a request for a missing or a whole object."""
        path, _, query = path.partition("?")
        fields = dict(parse_qsl(query))
        if fields.keys() == {"list-type", "prefix", "delimiter"}:
            keys, folders, is_truncated, _ = self._backend.list_objects(
                self._buckets["bucket"], fields["prefix"], fields["delimiter"], None, 1000
            )
            items = [
                f"<Contents><Key>{escape(x.name)}</Key><ETag>{x.etag}</ETag><Size>{x.size}</Size>"
                f"<LastModified>{x.last_modified.isoformat()}Z</LastModified></Contents>"
                for x in keys
            ] + [f"<CommonPrefixes><Prefix>{escape(x)}</Prefix></CommonPrefixes>" for x in folders]
            text = f"<ListBucketResult>{''.join(items)}</ListBucketResult>"
            return None if is_truncated else (200, {}, text.encode())
        if query:
            return None
        if (key := self._key(path)) is None:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        if sent.keys() & {"Range", "If-Match", "If-None-Match"}:
            return None
        return 200, {"etag": key.etag, "last-modified": key.last_modified_RFC1123}, key.value

    def _key(self, path):
        return self._buckets["bucket"].keys.get(unquote(path.removeprefix("/bucket/")))

    def _range(self, path, sent, first, last):
        """Answer a range request for a large object directly. moto would read the whole object."""
        key = self._key(path)
        if key is None or first >= key.size or (key.size < 1 << 22 and not self.quick_reads):
            return None
        if sent.get("If-Match", key.etag) != key.etag:
            return None
        key._value_buffer.seek(first)
        content = key._value_buffer.read(last + 1 - first)
        byte_range = f"bytes {first}-{first + len(content) - 1}/{key.size}"
        headers = {"etag": key.etag, "last-modified": key.last_modified_RFC1123}
        return 206, headers | {"content-range": byte_range}, content


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    server = _ProxyServer()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if command := sys.argv[1:]:
        environment = os.environ | {_PORT_VARIABLE: str(server.server_port)}
        sys.exit(subprocess.call(command, env=environment))
    print(server.server_port, flush=True)
    sys.stdin.read()  # until the test process closes the pipe
