"""Sending a file's bytes to a network socket without copying them."""

import os


def send_from_file(socket_fd: int, file_fd: int, offset: int, count: int) -> int:
    """Send up to `count` bytes of a file to a non-blocking socket, and return how many were sent.

    The result is 0 if the socket is full, or if the system cannot do this. The socket refers to the
    file's pages, so a later write to the file can change bytes that the peer has not read yet.
    """
    try:
        return os.sendfile(socket_fd, file_fd, offset, count)
    except OSError:  # an ordinary write reports a real failure
        return 0
