"""Compile the kernels when a wheel is built. Without a compiler, the wheel is pure Python.

To cross-compile, set FLOAT_ARRAY_TARGET to a target such as "win-amd64", and CC to its compiler.
The build then fails if the kernels do not compile.
"""

import os
import re
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "float_array/kernels/native"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "src", KERNELS, "build.py")))["build"]
        self._scratch = tempfile.TemporaryDirectory()
        target = os.environ.get("FLOAT_ARRAY_TARGET")
        options = {"target": target} if target else {}
        try:
            paths = build() if version == "editable" else build(self._scratch.name, **options)
        except OSError as error:
            if target:
                raise
            self.app.display_warning(f"The kernels were not compiled, so NumPy stands in: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {path: f"{KERNELS}/{Path(path).name}" for path in paths}
            build_data["pure_python"] = False
            # The libraries know nothing of Python, so one wheel serves all its versions.
            platform = re.sub("[-.]", "_", target or sysconfig.get_platform())
            build_data["tag"] = f"py3-none-{platform}"

    def finalize(self, *_: Any) -> None:
        self._scratch.cleanup()
