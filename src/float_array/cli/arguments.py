"""The commands and their options."""

import argparse
import re
from typing import Any, NoReturn

from float_array.cli import convert, diff, digest, inspect, merge, verify
from float_array.formats.registry import written_suffixes
from float_array.kernels.native import loader
from float_array.models.merge.methods import METHODS

PROGRAM = "float-array"

_SOURCE = (
    "a checkpoint file, a shard index, a model folder, RUN[@VERSION], hf://owner/name, or a URL"
)
_TARGET = f"a model folder, or a file that ends in {written_suffixes()}"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in someone's script would break as soon as a like option was added.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 would pass for an option

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version  # slow

        print(f"{PROGRAM} {version(PROGRAM)}, with {loader.describe_kernels()}")
        parser.exit()


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def build_parser() -> argparse.ArgumentParser:
    """The options that it gives have a `run(options)`, which returns the exit status."""
    parser = _Parser(
        prog=PROGRAM,
        description="Inspect, compare, convert and merge checkpoints, in little memory.",
    )
    parser.add_argument(
        "--version", action=_ShowVersion, nargs=0, help="show the version, and the kernels in use"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Any, summary: str, more: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary}. {more}".strip())
        added.set_defaults(run=run)
        return added

    listing = command(
        "inspect", inspect.run, "List a checkpoint's tensors, or a channel's versions"
    )
    listing.add_argument("path", metavar="PATH", help=_SOURCE)
    listing.add_argument(
        "--stats", action="store_true", help="read the values: min, max, mean, NaN and infinities"
    )

    comparing = command(
        "diff",
        diff.run,
        "Compare two checkpoints",
        "Values are equal if |a - b| <= atol + rtol * |b|. Exits with 0 if all are, 1 if not, "
        "and 2 on an error.",
    )
    comparing.add_argument("a", metavar="A", help=_SOURCE)
    comparing.add_argument("b", metavar="B", help="another")
    comparing.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (0)")
    comparing.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (0)")
    comparing.add_argument(
        "--plot", metavar="FILE", help="draw the drift, by layer and tensor, as .png, .svg or .pdf"
    )
    comparing.add_argument(
        "--exact-names",
        action="store_true",
        help="do not line up a prefix, old buffers or the second names of tied weights",
    )
    for report in (listing, comparing):
        report.add_argument("--json", action="store_true", help="print JSON, not a table")
        report.add_argument(
            "--select",
            metavar="GLOB",
            action="append",
            default=[],
            help="report only the names that match; may be repeated",
        )
        report.add_argument(
            "--fold",
            action=argparse.BooleanOptionalAction,
            help="give repeated layers one row, as by default on a terminal",
        )

    hashing = command("digest", digest.run, "Print the fingerprint of a checkpoint's tensors")
    hashing.add_argument("path", metavar="PATH", help=_SOURCE)

    verifying = command(
        "verify",
        verify.run,
        "Test every checksum and size of a run or a checkpoint",
        "Exits with 0 if all is intact, 1 if anything is damaged, and 2 on an error.",
    )
    verifying.add_argument("path", metavar="PATH", help=_SOURCE)

    sides = "From a folder to a folder, the config, tokenizer, licence and parts come along."
    converting = command("convert", convert.convert, "Write a checkpoint anew", sides)
    converting.add_argument("source", metavar="SRC", help=_SOURCE)
    converting.add_argument("output", metavar="DST", help=_TARGET)
    converting.add_argument(
        "--lora",
        metavar="ADAPTER",
        action="append",
        default=[],
        help="fold in the LoRA adapter of a PEFT folder; may be repeated",
    )
    converting.add_argument(
        "--lora-scale",
        metavar="S",
        type=float,
        action="append",
        default=[],
        help="multiplies the alpha of the adapters: give one for all, or one for each (1)",
    )
    converting.add_argument(
        "--select",
        metavar="GLOB",
        action="append",
        default=[],
        help="keep only the names that match; may be repeated",
    )
    converting.add_argument(
        "--exclude",
        metavar="GLOB",
        action="append",
        default=[],
        help="drop the names that match, after --select; may be repeated",
    )
    converting.add_argument(
        "--set-config",
        metavar="KEY=JSON",
        action="append",
        default=[],
        help="set an entry of config.json, or remove it with null; may be repeated",
    )
    converting.add_argument(
        "--rename",
        metavar=("REGEX", "NEW"),
        nargs=2,
        action="append",
        default=[],
        help="substitute in each name that is kept; may be repeated",
    )

    merging = command("merge", merge.run, "Make one model of several", sides)
    merging.add_argument("sources", metavar="SRC", nargs="+", help=_SOURCE)
    merging.add_argument("-o", "--output", metavar="DST", required=True, help=_TARGET)
    merging.add_argument(
        "--coefficients",
        metavar="C",
        nargs="+",
        type=_numbers,
        help="one for each source, used as given; without them, the mean of models or 1 a delta",
    )
    merging.add_argument("--method", choices=METHODS, default="linear", help="(linear)")
    merging.add_argument("--base", metavar="SRC", help="the model that the sources were tuned from")
    merging.add_argument(
        "--density",
        metavar="D",
        type=_numbers,
        help="the share of each delta that ties and dare keep; or one for each, with commas",
    )
    merging.add_argument("--t", type=float, help="how far slerp goes towards the second (0.5)")
    merging.add_argument(
        "--scale", type=float, default=1.0, help="of what is added to the base (1)"
    )
    merging.add_argument("--seed", type=int, default=0, help="of dare's draws (0)")

    for writing in (converting, merging):
        writing.add_argument("--dtype", help="of the floating-point tensors, such as bfloat16")
        writing.add_argument(
            "--cast-all",
            action="store_true",
            help="with --dtype, also cast what the model's release or library keeps in float32",
        )
        writing.add_argument("--max-shard-size", metavar="SIZE", help="such as 5GB or 500MiB")
        writing.add_argument(
            "--scheduler", metavar="ADDRESS", help="have a Dask cluster compute and write"
        )
    for writing in (comparing, converting, merging):
        writing.add_argument("--force", action="store_true", help="overwrite what is there")
    return parser
