"""Tests the Windows wheel under Wine.

The steps are the lists of tests in tests/windows, "kills" (the stress suite that kills saves), and
"checkpoints" (which compares the bytes of saved checkpoints with Linux). Two steps run at a time.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tools.programs import (
    PYTHON_VERSION,
    ROOT,
    WORK,
    Command,
    compare_checkpoints,
    conda_environment,
    environment,
    install_packages,
    require,
    run,
)
from tools.wheels import COMPILERS, build_wheel

_TARGET = "win-amd64"
_FOLDER = WORK / "windows"
_HOME, _PREFIX, _CHECKPOINTS = _FOLDER / "python", _FOLDER / "prefix", _FOLDER / "checkpoints"
_PYTHON: Command = ["wine", _HOME / "python.exe"]
_LISTS = ROOT / "tests/windows"
_EXTRAS = "[hub,gguf,plot,serve]"
# pip on Linux does not see that pytest and tqdm need colorama on Windows, or that trio needs cffi.
_PACKAGES = (
    "anyio cffi colorama h5py loky pip psutil pytest pytest-timeout safetensors threadpoolctl trio"
)
_WINE = {
    "WINEPREFIX": str(_PREFIX),
    "WINEDEBUG": "-all",
    # No installers for Mono or Gecko, no debugger window, and Microsoft's C runtime before Wine's.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=;ucrtbase=n,b",
    "LC_ALL": "C.UTF-8",  # Wine encodes file names by the locale
}


def _call(command: Command) -> tuple[int, str]:
    """Run a command that uses Wine, and return its exit status and its output."""
    # Python under Wine needs pipes as its standard streams.
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=environment(**_WINE),
        input=b"",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return done.returncode, done.stdout.decode(errors="replace").replace("\r\n", "\n")


def _succeed(command: Command) -> str:
    status, output = _call(command)
    if status:
        sys.exit(f"{output}\nThis command exited with status {status}: {command}")
    return output


@contextmanager
def _wine_server() -> Iterator[None]:
    """Keep a Wine server for our prefix running, and then stop it with all its processes."""
    _PREFIX.mkdir(parents=True, exist_ok=True)
    command = ["wineserver", "--foreground", "--persistent"]
    with subprocess.Popen(command, env=environment(**_WINE)) as server:
        try:
            # Wine's services start now, or they would inherit a later command's pipe and hold it.
            subprocess.run(
                ["wine", "winecfg", "-v", "win10"],
                env=environment(**_WINE),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                check=True,
            )
            yield
        finally:
            server.send_signal(signal.SIGINT)


def _install(wheel: Path) -> None:
    """Install a Windows Python, and the wheel as a user would, with that Python's pip."""
    conda_environment(_HOME, "win-64", f"python={PYTHON_VERSION}", "ucrt")
    wanted, stamp = f"{wheel}{_EXTRAS} {_PACKAGES}", _HOME / ".requirements"
    state = wanted + (ROOT / "pyproject.toml").read_text()
    if not stamp.exists() or stamp.read_text() != state:
        packages = [f"{wheel}{_EXTRAS}", *_PACKAGES.split()]
        install_packages(_HOME / "Lib/site-packages", ["win_amd64"], packages)
        stamp.write_text(state)
    # Packages that are written in Rust need this system library, which Wine 8 lacks.
    library = _PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
    run([COMPILERS[_TARGET], "-shared", "-o", library, _LISTS / "bcryptprimitives.c", "-ladvapi32"])
    pip = [*_PYTHON, "-m", "pip", "--isolated"]
    _succeed([*pip, "install", "--no-index", "--no-deps", "--force-reinstall", f"Z:{wheel}"])
    _succeed([*pip, "check"])
    print(version := _succeed(["wine", _HOME / "Scripts/float-array.exe", "--version"]), flush=True)
    if "compiled kernels" not in version:
        sys.exit("The kernels in the Windows wheel did not load.")


def _steps(linux_python: str) -> dict[str, Command]:
    # Each pytest process gets an S3 server of its own, which runs on the Linux side.
    pytest = [linux_python, "-P", "tests/storage/servers.py", *_PYTHON, "-m", "pytest", "-q"]
    steps: dict[str, Command] = {"kills": [*_PYTHON, "-m", "stress", "kills", "--count", "200"]}
    for path in sorted(_LISTS.glob("*.txt")):
        lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
        steps[path.stem] = [*pytest, "--tb=short", "-p", "no:cacheprovider", *filter(None, lines)]
    steps["checkpoints"] = [*_PYTHON, "-m", "tests.checkpoint_set", "write", f"Z:{_CHECKPOINTS}"]
    return steps


def _passes(name: str, command: Command) -> bool:
    start = time.monotonic()
    status, output = _call(command)
    outcome = f"FAILED with status {status}" if status else "passed"
    print(f"{output}== {name}: {outcome} in {time.monotonic() - start:.0f} s\n", flush=True)
    return not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="this machine's development Python")
    parser.add_argument("steps", nargs="*", help="the steps to run (default: all)")
    options = parser.parse_args()
    steps = _steps(options.python)
    names = options.steps or list(steps)
    if unknown := set(names) - set(steps):
        parser.error(f"no step is called {', '.join(unknown)}. Choose from: {', '.join(steps)}")
    require(COMPILERS[_TARGET], "wine", "micromamba")
    wheel = build_wheel(_TARGET, _FOLDER)
    shutil.rmtree(_CHECKPOINTS, ignore_errors=True)
    with _wine_server(), ThreadPoolExecutor(2) as threads:
        _install(wheel)
        passed = threads.map(_passes, names, [steps[name] for name in names])
        failed = [name for name, has_passed in zip(names, passed, strict=True) if not has_passed]
    if "checkpoints" in names and "checkpoints" not in failed:
        compare_checkpoints(_CHECKPOINTS, options.python)
    if failed:
        sys.exit(f"These steps failed under Wine: {', '.join(failed)}")


if __name__ == "__main__":
    main()
