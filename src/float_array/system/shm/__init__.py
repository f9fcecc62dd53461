"""Memory mappings, shared memory, and the ways in which processes pass open files to each other.

`linux`, `macos` and `windows` each define the names below, with the same signatures. `posix` has
what the first two share. The docstrings in `posix` and `linux` state each function's contract.
"""

import sys

if sys.platform == "linux":
    from float_array.system.shm.linux import *  # noqa: F403
elif sys.platform == "win32":
    from float_array.system.shm.windows import *  # noqa: F403
else:
    from float_array.system.shm.macos import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "HAS_MEMORY_CHANNELS",
    "MAPS_READ_ONLY",
    "MAX_MAPPED_GAP",
    "SHARES_DESCRIPTORS",
    "connect_locally",
    "create_memory_file",
    "create_memory_path",
    "create_ticket",
    "descriptor_path",
    "has_private_pages",
    "has_shared_locks",
    "identify_path",
    "is_page_writable",
    "listen_locally",
    "lock_shared",
    "make_private",
    "map_copy_on_write",
    "map_for_reading",
    "map_shared",
    "may_be_segment",
    "open_path",
    "page_fault_mark",
    "receive_descriptor",
    "reopen",
    "reserve_addresses",
    "send_descriptor",
    "set_size",
    "unmap",
]
