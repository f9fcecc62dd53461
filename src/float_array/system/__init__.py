"""Every call that differs by operating system. Nothing else in the package makes one.

`linux`, `macos` and `windows` each define the names below, with the same signatures. `posix` has
what the first two share. The docstrings in `posix` and `linux` state each function's contract.
Memory mappings and shared memory are in the subpackage `shm`.
"""

import sys

if sys.platform == "linux":
    from float_array.system.linux import *  # noqa: F403
elif sys.platform == "win32":
    from float_array.system.windows import *  # noqa: F403
else:
    from float_array.system.macos import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "CAN_SWITCH_SYMLINKS",
    "CORES",
    "CUDA_DRIVER",
    "SIGNAL_POLL_SECONDS",
    "TERMINATION_SIGNALS",
    "Permissions",
    "copy_permissions",
    "hostname",
    "is_bucket_mount",
    "is_network_disk",
    "is_plain_name",
    "is_writable",
    "keep_freed_blocks",
    "large_temp_folder",
    "list_folder",
    "lock_unused_byte",
    "long_path",
    "map_anonymous",
    "max_open_files",
    "on_fork",
    "open_file",
    "open_folder",
    "open_for_synced_writes",
    "process_exists",
    "read_at",
    "read_into_at",
    "read_permissions",
    "real_path",
    "release_pages",
    "remove_file",
    "remove_folder",
    "rename",
    "reopen_for_reading",
    "replace_file",
    "send_from_file",
    "start_writeback",
    "stat_file",
    "sync_file",
    "sync_folder",
    "tidy_folder",
    "trim_heap",
    "try_lock",
    "unlock",
    "write_at",
]
