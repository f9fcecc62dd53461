"""Tests the aarch64 wheel under qemu: the kernels' tests, and the bytes of saved checkpoints."""

import argparse
import shlex
import shutil
from pathlib import Path

from tools.programs import (
    PYTHON_VERSION,
    WORK,
    compare_checkpoints,
    conda_environment,
    install_packages,
    require,
    run,
)
from tools.wheels import COMPILERS, build_wheel

_TARGET = "linux-aarch64"
_FOLDER = WORK / "arm"
# A common server processor, which is much quicker to emulate than the default with all extensions.
# Debian installs the system's libraries in this folder, together with the cross compiler.
_QEMU = "qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
_PLATFORMS = [f"manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)]
# qemu does not pass MADV_FREE on, and the memory that /proc reports is the emulator's.
_NOT_EMULATED = "tests/kernels/test_memory.py::test_the_cache_is_bounded"


def _set_up_python(wheel: Path) -> Path:
    """Install an aarch64 Python with the wheel, and return a script that runs it under qemu."""
    home = conda_environment(_FOLDER / "python", _TARGET, f"python={PYTHON_VERSION}")
    packages = home / f"lib/python{PYTHON_VERSION}/site-packages"
    install_packages(packages, _PLATFORMS, [wheel, "pytest", "pytest-timeout"])
    # With -0, sys.executable is the script, so the Pythons that tests start are emulated too.
    script, python = home / "bin/python-qemu", shlex.quote(f"{home}/bin/python{PYTHON_VERSION}")
    script.write_text(f'#!/bin/sh\nexec {_QEMU} -0 "$0" {python} "$@"\n')
    script.chmod(0o755)
    return script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="this machine's development Python")
    options = parser.parse_args()
    require(COMPILERS[_TARGET], "qemu-aarch64", "micromamba")
    python = _set_up_python(build_wheel(_TARGET, _FOLDER))
    checkpoints = _FOLDER / "checkpoints"
    shutil.rmtree(checkpoints, ignore_errors=True)
    # This fails unless the wheel's kernels load.
    run([python, "-m", "tests.checkpoint_set", "write", checkpoints])
    run([python, "-m", "pytest", "-q", "tests/kernels", "--deselect", _NOT_EMULATED])
    compare_checkpoints(checkpoints, options.python)


if __name__ == "__main__":
    main()
