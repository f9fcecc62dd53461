"""The commands that move a channel between machines: `float-array serve` and `mirror`."""

import errno
import os
import re
from argparse import Namespace
from typing import Any, NoReturn
from urllib.parse import quote

from float_array._runtime.cell import Cell
from float_array._runtime.messages import printable, quoted, warn
from float_array.channel.api import Channel
from float_array.channel.backend import ChannelBackend, is_url
from float_array.channel.mirror import Mirror
from float_array.channel.store.backend import StoreBackend
from float_array.checkpoints.model_folder import ModelFolder
from float_array.checkpoints.runs import Run
from float_array.storage.remote.obstore_client import without_secrets
from float_array.system import long_path

TOKEN_VARIABLE = "FLOAT_ARRAY_TOKEN"


def run_serve(options: Namespace) -> NoReturn:
    token = os.environ.get(TOKEN_VARIABLE) or None
    channel, tls = Channel(_checked_path(options.path)), _tls_context(options.cert, options.key)
    if not channel.versions():
        warn(f"{printable(without_secrets(options.path))} has no version yet.")
    with channel.serve(options.host, options.port, token=token, ssl_context=tls) as server:
        print(without_secrets(server.url) if token else server.url, flush=True)
        while True:
            Cell[None]().block()  # on Windows, Ctrl-Break does not interrupt `time.sleep`


def _tls_context(certificate: str | None, key: str | None) -> Any:
    if certificate is None:
        if key is not None:
            raise ValueError("--key needs a certificate. Pass --cert too.")
        return None
    import ssl  # slow to import

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(long_path(certificate), key and long_path(key))
    except OSError as error:
        files = " and ".join(filter(None, [certificate, key]))
        raise ValueError(
            f"No certificate and key could be read from {printable(files)}: {error.strerror}. "
            "Pass PEM files as --cert and --key."
        ) from None
    return context


def run_mirror(options: Namespace) -> int:
    if is_url(_checked_path(options.output)):
        raise ValueError("A web server can only be the source. Mirror to a folder or a bucket.")
    if options.ca_file is not None and not options.source.startswith("https://"):
        raise ValueError("--ca-file applies only to a source whose URL starts with https://.")
    if (model := options.side_files_from) is not None and ModelFolder.of(model) is None:
        text = "--side-files-from must be a model folder"
        raise FileNotFoundError(errno.ENOENT, text, without_secrets(model))
    run, channel = _open_source(_checked_path(options.source), options.ca_file)
    target = StoreBackend(options.output, ..., False, None, None)
    mirror = Mirror(run, target, options.keep, model, _print_version)
    mirror.copy_once() if options.once else mirror.follow(channel)
    return 0


def _open_source(source: str, ca_file: str | None) -> tuple[Run, ChannelBackend]:
    if not is_url(source):
        return (backend := StoreBackend(source, ..., False, None, None)), backend
    from float_array.channel.http.backend import HttpBackend  # imports ssl, which is slow

    served = HttpBackend(_with_token(source), {} if ca_file is None else {"ca_file": ca_file})
    return served.run, served.for_follower()


def _checked_path(path: str) -> str:
    """Refuse a server's address that lacks its scheme, since its token would become a file name."""
    if re.match(r":[^@]*@|[^/]*@[^/]*:[0-9]+(/|$)", path):
        raise ValueError("The server's address has no scheme. Write http://:TOKEN@host:port.")
    return path


def _with_token(source: str) -> str:
    """Add the token in the environment to a server's URL, unless it has a login or a signature."""
    if not (token := os.environ.get(TOKEN_VARIABLE)) or "@" in source or "?" in source:
        return source
    return source.replace("://", f"://:{quote(token, safe='')}@", 1)


def _print_version(number: int, pin: str | None) -> None:
    print(f"version {number}{'' if pin is None else f', pinned as {quoted(pin)}'}", flush=True)
