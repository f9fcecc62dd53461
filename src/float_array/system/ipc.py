"""Local sockets that pass file descriptors, and pipes that wake other processes."""

import os
import select
import socket
import sys

HAS_ABSTRACT_SOCKETS = HAS_EPOLL = sys.platform == "linux"


def local_socket() -> socket.socket:
    """Create a socket for talking to processes on this machine."""
    return socket.socket(socket.AF_UNIX)


def listen_locally() -> socket.socket:
    """Listen at a random abstract address, which leaves no file to clean up."""
    listener = local_socket()
    listener.bind(b"\0float-array-" + os.urandom(8).hex().encode())
    listener.listen(socket.SOMAXCONN)
    return listener


def send_descriptor(connection: socket.socket, fd: int) -> None:
    """Send a duplicate of a file descriptor over a local socket."""
    socket.send_fds(connection, [b"."], [fd])


def receive_descriptor(connection: socket.socket) -> int | None:
    """Receive a file descriptor from a local socket. Return None if the peer sent none."""
    _, fds, _, _ = socket.recv_fds(connection, 1, 1)
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return fds[0]


def nonblocking_pipe() -> tuple[int, int]:
    """Create a pipe whose ends never block, and return the read end and the write end."""
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


class EdgeWatcher:
    """Lets a process wait for the next write to a pipe, without reading from the pipe."""

    def __init__(self, fd: int) -> None:
        self._epoll = select.epoll(1)
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)
        # An event loop can wait until this descriptor is readable, and then call `wait(0)`.
        self.fd = self._epoll.fileno()

    def wait(self, seconds: float) -> None:
        """Block until the pipe is written to or closed, for at most `seconds`."""
        self._epoll.poll(seconds)
