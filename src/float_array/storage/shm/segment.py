"""Shared memory with no name, which the kernel frees when its last user is gone.

A segment is written once and then only read. Its descriptor is needed only to show it to another
process, so the least recently used ones are closed to stay within the process's limit. A segment
without one is still mapped; to be passed on, it is copied again.
"""

import errno
import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from float_array._runtime.messages import format_size
from float_array.base.dtypes import NDArray
from float_array.storage.local_file import LocalFile
from float_array.storage.mmap import Descriptor, descriptor_budget, map_bytes
from float_array.system.memory import create_memory_file

# Below this many bytes, the pipe is as fast.
LARGE = 256 << 10

_NO_ROOM = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)

_numbers = count()
_open: OrderedDict[int, Descriptor] = OrderedDict()


def new_descriptor() -> Descriptor:
    """Of an empty file with no name."""
    if (fd := create_memory_file()) is not None:
        return Descriptor(fd).close_in_children()
    empty = LocalFile.temporary(None)  # not its own descriptor, which has noted its size as 0
    return Descriptor(os.dup(empty.descriptor.fd)).close_in_children()


class Segment:
    """Shared memory that has been filled."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._number = next(_numbers)
        self._descriptor = weakref.ref(descriptor)
        _open[self._number] = descriptor
        budget = descriptor_budget()
        with suppress(KeyError):
            while len(_open) > budget:
                _open.popitem(last=False)

    def descriptor(self) -> Descriptor | None:
        """Its descriptor, which stays open while the caller holds it; None if it is closed."""
        with suppress(KeyError):
            _open.move_to_end(self._number)
        descriptor = self._descriptor()
        return descriptor and descriptor.descriptor()

    def __del__(self, _open: OrderedDict[int, Descriptor] = _open) -> None:  # also during exit
        _open.pop(self._number, None)


def map_segment(descriptor: Descriptor) -> NDArray:
    """Filled shared memory as sealed bytes, whose views can be shown to other processes."""
    # A forked child inherits the mapping, so closing its descriptor there would free nothing.
    descriptor.close_in_children(False)
    with needing_shared_memory(size := descriptor.status.st_size):
        return map_bytes(descriptor.fd, size, Segment(descriptor))


@contextmanager
def needing_shared_memory(nbytes: int) -> Iterator[None]:
    """Have a lack of memory say how much was needed."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and "shared memory" not in str(error.strerror):
            error.strerror = (
                f"{error.strerror}: {nbytes} bytes ({format_size(nbytes)}) of shared memory are "
                "needed. Free some memory, or raise the limit of the process or its container"
            )
        raise
