"""Hands a descriptor to whichever process unpickles a ticket for it.

The sender keeps the descriptor open until the ticket is used, so it may drop the array as soon as
it has put it on a queue. Tickets are served on a Unix socket in Linux's abstract namespace, which
leaves no file behind. Any local process can reach such a socket, so a ticket is a random secret.
"""

import os
import socket
import threading
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork
from float_array.storage.mmap import Descriptor
from float_array.system.ipc import (
    HAS_ABSTRACT_SOCKETS,
    listen_locally,
    local_socket,
    receive_descriptor,
    send_descriptor,
)

_SECRET_BYTES = 16
_PATIENCE_SECONDS = 60


class FdToken:
    def __init__(self, address: bytes, secret: bytes) -> None:
        self._address, self._secret = address, secret

    def detach(self) -> int:
        """The descriptor, once. Raises OSError if the sender has gone."""
        with local_socket() as line:
            line.connect(self._address)
            line.settimeout(_PATIENCE_SECONDS)
            line.sendall(self._secret)
            fd = receive_descriptor(line)
        if fd is None:
            raise OSError("its ticket has been used already")
        return fd


class _FdServer:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self.reset()

    def reset(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener = None
        self._lock = threading.Lock()
        self._promised: dict[bytes, Descriptor] = {}

    def ticket(self, descriptor: Descriptor) -> Any:
        """A picklable object whose `detach()` gives a duplicate of the descriptor."""
        if not HAS_ABSTRACT_SOCKETS:
            return DupFd(descriptor.fd)
        listener = self._listener or run_shielded(self._listen)
        secret = os.urandom(_SECRET_BYTES)
        self._promised[secret] = descriptor
        return FdToken(listener.getsockname(), secret)

    def _listen(self) -> socket.socket:
        with self._lock:
            if self._listener is None:
                listener = listen_locally()
                start_thread(lambda: self._serve(listener))
                self._listener = listener
            return self._listener

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):  # that one receiver gets an error
                self._answer(listener.accept()[0])

    def _answer(self, line: socket.socket) -> None:
        with line:
            line.settimeout(5)
            descriptor = self._promised.pop(line.recv(_SECRET_BYTES), None)
            if descriptor is not None:
                send_descriptor(line, descriptor.fd)


fd_server = _FdServer()
after_fork(fd_server.reset)
