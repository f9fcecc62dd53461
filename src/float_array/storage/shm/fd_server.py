"""Passes a file descriptor over a local socket to the process that unpickles a token for it.

The server holds the descriptor open until the token is used, so the sender may drop an array as
soon as it has put the array on a queue. Any local process may be able to connect to the socket, so
each token has a random secret.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork
from float_array.storage.mmap import Descriptor
from float_array.system import shm as ipc

_SECRET_BYTES = 16
_TIMEOUT_SECONDS = 60

D = TypeVar("D", bound=Descriptor)


class FdToken:
    """A picklable token that the receiving process can exchange for a file descriptor, once."""

    def __init__(self, address: object, secret: bytes, needs_lock: bool) -> None:
        self._address, self._secret, self._needs_lock = address, secret, needs_lock

    def redeem(self, kind: type[D]) -> D:
        """Fetch the descriptor. Raise OSError if the sender has exited or the token was used."""
        with ipc.connect_locally(self._address) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.sendall(self._secret)
            if (fd := ipc.receive_descriptor(connection)) is None:
                raise OSError("the same message has already been unpickled once")
            descriptor = kind(fd)
            if self._needs_lock:  # the sender holds its own lock until the connection is closed
                descriptor.lock = ipc.lock_shared(fd)
        return descriptor


class _FdServer:
    """Serves the descriptors that this process has offered, on a thread that starts on demand."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        after_fork(self._reset)()

    def _reset(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener = None
        self._lock = threading.Lock()
        self._offered: dict[bytes, Descriptor] = {}  # by secret
        self._thread = threading.local()  # `secrets` is set while `record_offers` runs

    def offer(self, descriptor: Descriptor) -> FdToken:
        """Return a picklable token that can be redeemed for a duplicate of the descriptor."""
        listener = self._listener or run_shielded(self._listen)
        secret = os.urandom(_SECRET_BYTES)
        self._offered[secret] = descriptor
        getattr(self._thread, "secrets", []).append(secret)
        return FdToken(listener.getsockname(), secret, descriptor.lock is not None)

    def record_offers(self, secrets: list[bytes], dump: Callable[[Any], None], value: Any) -> None:
        """Call `dump(value)`, and add the secrets of the tokens that it pickles to `secrets`."""
        self._thread.secrets = secrets
        try:
            dump(value)
        finally:
            vars(self._thread).pop("secrets", None)

    def withdraw(self, secrets: list[bytes]) -> None:
        """Release the descriptors of tokens that will never be used, and empty the list."""
        while secrets:
            self._offered.pop(secrets.pop(), None)

    def _listen(self) -> socket.socket:
        with self._lock:
            if self._listener is None:
                listener = ipc.listen_locally()
                start_thread(lambda: self._serve(listener))
                self._listener = listener
            return self._listener

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):  # that receiver gets an error, and the others are unaffected
                self._answer(listener.accept()[0])

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(5)
            descriptor = self._offered.pop(connection.recv(_SECRET_BYTES), None)
            if descriptor is not None:
                ipc.send_descriptor(connection, descriptor.fd)


fd_server = _FdServer()
