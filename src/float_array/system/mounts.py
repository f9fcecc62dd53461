"""What kind of file system a path is on, and what network disks and bucket mounts need."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NETWORK_DISK = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|lustre|gpfs|beegfs|weka|panfs|afs")
_BUCKET_MOUNT = re.compile(r"fuse\b.*(gcsfuse|mountpoint-s3|s3fs|goofys|geesefs|blobfuse|rclone)")

# What such a mount answers to a rename, or to a write that is out of order.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ESPIPE)


def _mount_of(device: int) -> str:
    """The type and source of the mount in Linux's table, or "" if it is not known."""
    try:
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return ""
    row = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+ \S*)"
    return found[1] if (found := re.search(row, table, re.MULTILINE)) else ""


def is_network_disk(device: int) -> bool:
    """Whether another machine could delete a file there while this one has it open."""
    return bool(_NETWORK_DISK.match(_mount_of(device)))


def is_bucket_mount(device: int) -> bool:
    """Whether files there must be written in order, and are uploaded again at each sync."""
    return os.major(device) == 0 and bool(_BUCKET_MOUNT.match(_mount_of(device)))


@contextmanager
def suggesting_url() -> Iterator[None]:
    """Add advice to the errors of a file system that lacks a call which a save needs."""
    try:
        yield
    except OSError as error:
        if error.errno in _UNSUPPORTED and error.strerror == os.strerror(error.errno):
            error.strerror += (
                ". If this is a mounted bucket, which cannot rename a file or write out of order, "
                "save to its URL instead, as s3://bucket/name, gs://bucket/name or az://bucket/name"
            )
        raise


def refresh_names(path: str) -> None:
    """Make NFS forget that `path`, or a name in it, was missing. It remembers that for a minute.

    Opening a folder makes the client ask the server whether that folder has changed.
    """
    try:
        os.scandir(path).close()
    except (FileNotFoundError, NotADirectoryError):
        if (parent := os.path.dirname(os.path.abspath(path))) != path:
            refresh_names(parent)
            with suppress(OSError):
                os.scandir(path).close()
    except (OSError, ValueError):
        pass
