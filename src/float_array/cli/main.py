"""The entry point: runs one command, and turns however it ends into a line and an exit status."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from float_array._runtime.messages import printable
from float_array.cli.arguments import PROGRAM, build_parser

_ERROR = 2  # 1 is for checkpoints that differ
_SIGNALLED = 128  # plus the signal's number, as shells report it

_LONGEST_LINE = 1000


class _Terminated(BaseException):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a tensor's name may be any Unicode
    try:
        with _unwinding_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            options = build_parser().parse_args(argv)
            status: int = options.run(options)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        _say("interrupted")
        return _SIGNALLED + signal.SIGINT
    except _Terminated:
        _say("terminated")
        return _SIGNALLED + signal.SIGTERM
    except BrokenPipeError:  # as from `| head`
        _discard_output()
        return _SIGNALLED + signal.SIGPIPE
    except Exception as error:
        _say(f"error: {_described(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return _ERROR


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that a job which its scheduler stops removes its partial files, as after Ctrl-C."""

    def unwind(*_: object) -> NoReturn:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _discard_output() -> None:
    """Or Python would fail to flush it again at exit, and print a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _described(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror and error.filename is not None:
        # Some of our own messages are sentences that the path completes.
        ends_open = error.strerror.endswith((" in", " not"))
        text = f"{error.strerror}{'' if ends_open else ':'} {error.filename}"
    elif not text or isinstance(error, LookupError | AttributeError | AssertionError):
        text = f"{type(error).__name__} {text}"
    return "\n".join([text, *getattr(error, "__notes__", ())])


def _say(text: str) -> None:
    line = ""
    for part in filter(None, map(str.strip, text.split("\n"))):
        line += (" " if line.endswith((":", ".")) else "; ") + part if line else part
        if len(line) > _LONGEST_LINE:
            line = f"{line[:_LONGEST_LINE]} ..."
            break
    print(f"{PROGRAM}: {printable(line)}", file=sys.stderr)
