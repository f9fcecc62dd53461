"""The entry point of the `float-array` command: its arguments, error reports and exit statuses."""

import argparse
import logging
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from float_array._runtime.messages import log, printable
from float_array.cli import convert, diff, inspect, network, verify
from float_array.cli.quantize import SAME
from float_array.cli.shell import discard_output, expand_wildcards, portable_output
from float_array.formats.registry import written_suffixes
from float_array.kernels.native import loader
from float_array.models.merge.methods import METHODS
from float_array.models.quant.quantize import DEFAULT_GROUP_SIZE, SCHEMES
from float_array.system import TERMINATION_SIGNALS

PROGRAM = "float-array"

_SOURCE = "a checkpoint file, shard index, model folder, RUN[@VERSION], hf://owner/name or URL"
_TARGET = f"a model folder, or a file that ends in {written_suffixes()}"

_ERROR = 2  # 1 means that checkpoints differ, or are corrupt
_SIGNALLED = 128  # plus the signal's number, as shells report it
_SIGPIPE = 13  # Windows has no such signal, but the exit status is the same there
_MAX_LINE_LENGTH = 1000

# The options that are paths to read, in which wildcards are expanded if the shell does not do so.
_INPUTS = ("path", "a", "b", "source", "sources", "base", "side_files_from")

# In arguments that are joined by null characters: the login of a URL (whose scheme may be missing),
# the query string of a URL, and the value of an option such as --token, which does not exist.
_SECRET = re.compile(
    r"(?:://|\0:)([^\0]*)@(?:[^\0?]*\?([^\0]*))?|://[^\0?]*\?([^\0]*)|\0--?token[=\0]([^\0]*)"
)

_AddArgument = Callable[..., object]  # a parser's `add_argument` method


class _Terminated(BaseException):
    """Raised in the main thread on SIGTERM or Ctrl-Break, as KeyboardInterrupt is on SIGINT."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    with portable_output():
        return _run(sys.argv[1:] if argv is None else argv)


def _run(arguments: Sequence[str]) -> int:
    try:
        with _unwinding_on_sigterm(), _printing_log(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message(f"warning: {message}")
            options = _parse_arguments(arguments)
            expand_wildcards(options, _INPUTS)
            status: int = options.run(options)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        _print_message("interrupted")
        return _SIGNALLED + signal.SIGINT
    except _Terminated:
        _print_message("terminated")
        return _SIGNALLED + signal.SIGTERM
    except BrokenPipeError:  # as from `| head`
        discard_output()
        return _SIGNALLED + _SIGPIPE
    except Exception as error:
        _print_message(f"error: {_error_text(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            discard_output()
        return _ERROR


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the command line. An error may quote any argument, so secrets are removed from it."""
    try:
        return build_parser().parse_args(arguments)
    except ValueError as error:
        message = str(error)
    line = "\0".join(["", *arguments])
    found = [text for match in _SECRET.finditer(line) for text in match.groups() if text]
    for secret in sorted(found, key=len, reverse=True):
        message = message.replace(repr(secret)[1:-1], "***").replace(secret, "***")
    raise ValueError(message)


class _LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_message(f"warning: {record.getMessage()}")


@contextmanager
def _printing_log() -> Iterator[None]:
    """Print the library's logged warnings in the same form as the command's other messages."""
    log.addHandler(handler := _LogPrinter(logging.WARNING))
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM and Ctrl-Break into an exception, so that the job removes its partial files."""

    def unwind(*_: object) -> NoReturn:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.Signals[name] for name in TERMINATION_SIGNALS]
    before = {number: signal.signal(number, unwind) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _error_text(error: Exception) -> str:
    """Return the text that the user sees for an error, including the error's notes."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror and error.filename is not None:
        text = f"{error.strerror}: {error.filename}"
    elif not text or isinstance(error, LookupError | AttributeError | AssertionError):
        text = f"{type(error).__name__} {text}"
    return "\n".join([text, *getattr(error, "__notes__", ())])


def _print_message(text: str) -> None:
    """Print a message to stderr as a single line, truncated if it is very long."""
    line = ""
    for part in filter(None, map(str.strip, text.split("\n"))):
        line += (" " if line.endswith((":", ".")) else "; ") + part if line else part
        if len(line) > _MAX_LINE_LENGTH:
            line = f"{line[:_MAX_LINE_LENGTH]} ..."
            break
    print(f"{PROGRAM}: {printable(line)}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises ValueError on bad arguments, instead of exiting."""

    def __init__(self, **options: Any) -> None:
        # An abbreviated option in a script would break when a similar option is added.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is not an option

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # slow to import

        print(f"{PROGRAM} {version(PROGRAM)}, with {loader.describe_kernels()}")
        parser.exit()


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.:%\[\]-]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host name or an IP address")
    return text


def _keep(text: str) -> int | None:
    if text != "all" and not (text.isdecimal() and 0 < int(text) < 1 << 63):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a positive number nor 'all'")
    return None if text == "all" else int(text)


def _add_repeated(add: _AddArgument, flag: str, metavar: Any, text: str, **options: Any) -> None:
    add(flag, metavar=metavar, action="append", default=[], help=f"{text}; repeatable", **options)


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser. Call `options.run(options)` to run the parsed command."""
    parser = _Parser(
        prog=PROGRAM,
        description="Inspect, compare, convert, merge, serve and mirror checkpoints.",
    )
    parser.add_argument(
        "--version", action=_ShowVersion, nargs=0, help="show the version and the kernels in use"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Any, summary: str, more: str = "") -> _AddArgument:
        added = commands.add_parser(name, help=summary, description=f"{summary}. {more}".strip())
        added.set_defaults(run=run)
        return added.add_argument

    add = command("inspect", inspect.run, "List a checkpoint's tensors, or a channel's versions")
    add("path", metavar="PATH", help=_SOURCE)
    add("--stats", action="store_true", help="also report min, max, mean, NaNs and infinities")
    _add_report_options(add)

    add = command(
        "diff",
        diff.run,
        "Compare two checkpoints",
        "Values are equal if |a - b| <= atol + rtol * |b|. Exits with 0 if all are equal, 1 if "
        "not, and 2 on an error.",
    )
    add("a", metavar="A", help=_SOURCE)
    add("b", metavar="B", help="the checkpoint to compare A with")
    add("--rtol", type=float, default=0.0, help="the relative tolerance (default: 0)")
    add("--atol", type=float, default=0.0, help="the absolute tolerance (default: 0)")
    add("--plot", metavar="FILE", help="plot each tensor's change to a .png, .svg or .pdf file")
    add("--force", action="store_true", help="overwrite an existing plot")
    add(
        "--exact-names",
        action="store_true",
        help="do not ignore differences in name prefixes, old buffers and stored tied weights",
    )
    _add_report_options(add)

    add = command("digest", verify.run_digest, "Print the fingerprint of a checkpoint's tensors")
    add("path", metavar="PATH", help=_SOURCE)

    add = command(
        "verify",
        verify.run_verify,
        "Check every checksum and size of a checkpoint or of a channel's folder",
        "Exits with 0 if everything is intact, 1 if anything is corrupt, and 2 on an error.",
    )
    add("path", metavar="PATH", help=_SOURCE)

    copied = "Between model folders, the config, tokenizer, licence and all parts are included."
    add = command(
        "convert", convert.run_convert, "Change a checkpoint's format, dtype or names", copied
    )
    add("source", metavar="SRC", help=_SOURCE)
    add("output", metavar="DST", help=_TARGET)
    _add_repeated(add, "--lora", "ADAPTER", "merge in the LoRA adapter from a PEFT folder")
    scales = "multiply the adapters' alpha by S; give one for all, or one for each (default: 1)"
    _add_repeated(add, "--lora-scale", "S", scales, type=float)
    _add_repeated(add, "--select", "GLOB", "keep only the tensors whose names match")
    _add_repeated(add, "--exclude", "GLOB", "drop the tensors whose names match, after --select")
    _add_repeated(add, "--set-config", "KEY=JSON", "set an entry of config.json; null removes it")
    _add_repeated(add, "--rename", ("REGEX", "NEW"), "rename tensors, as re.sub does", nargs=2)
    _add_output_options(add)

    add = command("merge", convert.run_merge, "Merge several models into one", copied)
    add("sources", metavar="SRC", nargs="+", help=_SOURCE)
    add("-o", "--output", metavar="DST", required=True, help=_TARGET)
    add(
        "--coefficients",
        metavar="C",
        nargs="+",
        type=_numbers,
        help="one weight per source, not normalized (default: the mean, or 1 per task vector)",
    )
    add("--method", choices=METHODS, default="linear", help="the merge method (default: linear)")
    add("--base", metavar="SRC", help="the model that the sources were fine-tuned from")
    add(
        "--density",
        metavar="D",
        type=_numbers,
        help="the fraction of each task vector that ties and dare keep; or D,D,... per source",
    )
    add(
        "--t", type=float, help="slerp's position from the first model to the second (default: 0.5)"
    )
    add("--scale", type=float, default=1.0, help="multiply the merged task vector (default: 1)")
    add("--seed", type=int, default=0, help="the seed of dare's random masks (default: 0)")
    _add_output_options(add)

    add = command(
        "serve",
        network.run_serve,
        "Serve a channel over HTTP, until interrupted",
        f"Prints the URL. The token is {network.TOKEN_VARIABLE}, or else a random one in that URL.",
    )
    add("path", metavar="RUN", help="a channel's folder, on a disk or in a bucket")
    add(
        "--host",
        type=_host,
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1)",
    )
    add("--port", type=_port, default=0, help="the port to listen on (default: any free port)")
    add("--cert", metavar="FILE", help="serve HTTPS with the certificate chain in this PEM file")
    add("--key", metavar="FILE", help="the private key, if the --cert file does not contain it")

    add = command(
        "mirror",
        network.run_mirror,
        "Follow a channel, and copy each version in full to another",
        "In a folder, DEST/latest always names a complete model folder (on Windows, only for "
        f"float-array). For a URL without a token, the token is {network.TOKEN_VARIABLE}.",
    )
    add("source", metavar="SOURCE", help="a channel's folder, bucket folder or http(s):// URL")
    add("output", metavar="DEST", help="a new folder or bucket folder, or an earlier mirror")
    add("--once", action="store_true", help="copy the versions that exist now, and exit")
    add(
        "--keep",
        metavar="N",
        type=_keep,
        default=...,
        help="keep the newest N versions, or 'all', and the pinned ones (default: as many as "
        "SOURCE or DEST keeps, whichever is more)",
    )
    add("--side-files-from", metavar="MODEL", help="take the config and tokenizer from this model")
    add("--ca-file", metavar="FILE", help="trust the certificate authority in this PEM file")
    return parser


def _add_report_options(add: _AddArgument) -> None:
    add("--json", action="store_true", help="print JSON instead of a table")
    _add_repeated(add, "--select", "GLOB", "report only the tensors whose names match")
    add(
        "--fold",
        action=argparse.BooleanOptionalAction,
        help="group repeated layers into one row (default: only on a terminal)",
    )


def _add_output_options(add: _AddArgument) -> None:
    add("--dtype", help="cast the floating-point tensors to this dtype, such as bfloat16")
    add(
        "--cast-all",
        action="store_true",
        help="also cast tensors that --dtype would leave in float32",
    )
    add(
        "--quantize",
        metavar="SCHEME",
        choices=[*SCHEMES, SAME],
        help=f"quantize the linear layers: {', '.join(SCHEMES)}, or {SAME} for the source's scheme",
    )
    add(
        "--group-size",
        metavar="N",
        type=int,
        help=f"the number of values that share a scale in int4 (default: {DEFAULT_GROUP_SIZE})",
    )
    _add_repeated(add, "--ignore", "GLOB", "with --quantize, leave the matching layers unquantized")
    add("--max-shard-size", metavar="SIZE", help="split into shards of this size, such as 5GB")
    add("--scheduler", metavar="ADDRESS", help="compute and write on this Dask cluster")
    add("--force", action="store_true", help="overwrite an existing model at the destination")
