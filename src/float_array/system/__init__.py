"""Every call that differs by operating system. Nothing else in the package makes one."""

import os

if os.name != "posix":
    raise ImportError("float-array needs a POSIX system, such as Linux. On Windows, use WSL.")
