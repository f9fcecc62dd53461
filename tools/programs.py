"""Runs the programs that the scripts need, and installs Pythons and packages of other platforms."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build"  # ignored by git. Delete it to set everything up again
PYTHON_VERSION = "3.11"  # 3.12 and later do not start under Wine 8

Command = Sequence[str | Path]

_DEBIAN_PACKAGES = {
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    "x86_64-linux-gnu-gcc": "gcc",
    "x86_64-w64-mingw32-gcc": "gcc-mingw-w64-x86-64",
    "qemu-aarch64": "qemu-user",
    "wine": "wine wine64",
}
# These settings would make a test use the checkout instead of the wheel, or run slowly.
_UNSET = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "FLOAT_ARRAY_KERNELS")


def require(*programs: str) -> None:
    """Exit with a message that says what to install, if any of the programs is missing."""
    missing = [name for name in programs if not shutil.which(name)]
    advice = []
    if packages := [_DEBIAN_PACKAGES[name] for name in missing if name != "micromamba"]:
        advice.append(f"On Debian or Ubuntu, run: apt-get install {' '.join(packages)}")
    if "micromamba" in missing:
        advice.append("To install micromamba, see https://mamba.readthedocs.io")
    if missing:
        sys.exit("\n".join([f"These programs are missing: {', '.join(missing)}.", *advice]))


def environment(**settings: str) -> dict[str, str]:
    """Return the environment variables for a child process."""
    return {name: value for name, value in os.environ.items() if name not in _UNSET} | settings


def run(command: Command, **settings: str) -> None:
    """Run a command in the project's root with more environment variables, and exit if it fails."""
    if status := subprocess.call(command, cwd=ROOT, env=environment(**settings)):
        sys.exit(f"This command exited with status {status}: {shlex.join(map(str, command))}")


def conda_environment(folder: Path, platform: str, *packages: str) -> Path:
    """Unpack conda-forge's packages for a platform into `folder`, unless that has been done."""
    stamp, wanted = folder / ".packages", " ".join(packages)
    if not stamp.exists() or stamp.read_text() != wanted:
        require("micromamba")
        shutil.rmtree(folder, ignore_errors=True)
        create: Command = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder]
        run(
            [*create, "--platform", platform, "--override-channels", "-c", "conda-forge", *packages]
        )
        stamp.write_text(wanted)
    return folder


def install_packages(folder: Path, platforms: Sequence[str], packages: Command) -> None:
    """Unpack the wheels of packages and their dependencies for another platform into `folder`."""
    options = [f"--platform={name}" for name in platforms]
    options += [f"--python-version={PYTHON_VERSION}", "--only-binary=:all:", f"--target={folder}"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
    run([*pip, "--no-warn-conflicts", *options, *packages])


def compare_checkpoints(folder: Path, python: str) -> None:
    """Check the checkpoints that another platform wrote, with this machine's `python`."""
    run([python, "-m", "tests.checkpoint_set", "compare", folder], PYTHONPATH=str(ROOT / "src"))
