"""Makes the commands behave alike in all shells: their wildcards, encodings and closed pipes."""

import errno
import glob
import io
import os
import re
import stat
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from float_array._runtime.messages import format_list, quoted
from float_array.system import is_plain_name, long_path


def expand_wildcards(options: Namespace, names: Iterable[str]) -> None:
    """Replace each pattern among the options `names` with the paths that match it, sorted.

    The shells of Windows pass `*` and `?` to the program. No file name can contain them there, so
    they are always wildcards. On other systems, this function does nothing.
    """
    if is_plain_name("*"):
        return
    for name in names:
        if isinstance(value := getattr(options, name, None), list):
            setattr(options, name, [path for pattern in value for path in _matches(pattern)])
        elif value is not None:
            if len(paths := _matches(value)) > 1:
                raise ValueError(f"{quoted(value)} matches {format_list(paths, 5)}. Name only one.")
            setattr(options, name, paths[0])


def _matches(pattern: str) -> list[str]:
    """Return the local paths that match `pattern`, or the pattern itself if there are none."""
    drive, rest = os.path.splitdrive(os.path.expanduser(pattern))  # a drive may contain "?"
    if "://" in pattern or not (found := re.match(r"(|[^*?]*[/\\])[^/\\]*?[*?]", rest)):
        return [pattern]
    folder = drive + found[1]
    inside = rest[len(found[1]) :].replace("[", "[[]")  # a bracket is an ordinary character
    names = glob.glob(inside, root_dir=long_path(folder or os.curdir))
    return [folder + name for name in sorted(names)] or [pattern]


@contextmanager
def portable_output() -> Iterator[None]:
    """Make stdout accept any text, end lines with "\\n", and report a closed pipe as such.

    If the process has no stdout or stderr, as under pythonw.exe, that stream's text is discarded.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may be any Unicode, which the encoding of a pipe may lack.
        sys.stdout.reconfigure(errors="backslashreplace", newline="\n")
    with (
        open(os.devnull, "w", encoding="utf-8", errors="replace") as null,
        redirect_stdout(_Output(sys.stdout or null)),
        redirect_stderr(sys.stderr or null),
    ):
        yield


class _Output:
    """A text stream that raises BrokenPipeError for a closed pipe, where Windows gives EINVAL."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._detecting_closed_pipe():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._detecting_closed_pipe():
            self._stream.flush()

    @contextmanager
    def _detecting_closed_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EINVAL and stat.S_ISFIFO(os.fstat(self.fileno()).st_mode):
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
            raise


def discard_output() -> None:
    """Redirect stdout to the null device, so that Python's flush at exit cannot fail again."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), sys.stdout.fileno())
