"""`Ticket`, which lets a parent cancel a call that is already in the pipe to a pool's workers."""

import os
from typing import Self

from float_array.storage.mmap import Descriptor
from float_array.system.shm import create_ticket


class Ticket(Descriptor):
    """A pipe or file that holds one byte, which stands for the right to run or to cancel one call.

    The worker takes the byte before it runs the call, and the parent takes it to cancel the call.
    Only one of them can succeed, and neither waits for the other.
    """

    @classmethod
    def create(cls) -> Self:
        """Return a ticket that nobody has taken, and that a forked child cannot take."""
        return cls(create_ticket()).close_in_children()

    def take(self) -> bool:
        """Return True for the first caller in any process, and False for all others."""
        try:
            return bool(os.read(self.fd, 1))
        except OSError:
            return False
