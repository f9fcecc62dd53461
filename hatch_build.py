"""Compile the kernels when a wheel is built. Without a compiler, the wheel is pure Python."""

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
        try:
            paths = build() if version == "editable" else build(self._scratch.name)
        except OSError as error:
            self.app.display_warning(f"The kernels were not compiled, so NumPy stands in: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {path: f"{KERNELS}/{Path(path).name}" for path in paths}
            build_data["pure_python"] = False
            # The libraries know nothing of Python, so one wheel serves all its versions.
            build_data["tag"] = f"py3-none-{re.sub('[-.]', '_', sysconfig.get_platform())}"

    def finalize(self, *_: Any) -> None:
        self._scratch.cleanup()
