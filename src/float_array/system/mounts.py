"""Detects network disks and mounted buckets, and works around how they differ from local disks."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NETWORK_DISK = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|lustre|gpfs|beegfs|weka|panfs|afs")
_BUCKET_MOUNT = re.compile(r"fuse\b.*(gcsfuse|mountpoint-s3|s3fs|goofys|geesefs|blobfuse|rclone)")

# The errors that a mounted bucket gives for a rename, or for a write that is out of order.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ESPIPE)


def _mount_of(device: int) -> str:
    """Return the type and source of a device's mount in the Linux mount table, or "" if unknown."""
    try:
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return ""
    row = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+ \S*)"
    return found[1] if (found := re.search(row, table, re.MULTILINE)) else ""


def is_network_disk(device: int) -> bool:
    """Return whether another machine could delete a file on this device while it is open here."""
    return bool(_NETWORK_DISK.match(_mount_of(device)))


def is_bucket_mount(device: int) -> bool:
    """Return whether the device is a mounted bucket, where files must be written in order.

    Such a mount also uploads a file again each time that it is synced.
    """
    return os.major(device) == 0 and bool(_BUCKET_MOUNT.match(_mount_of(device)))


@contextmanager
def suggesting_url() -> Iterator[None]:
    """Return a context that adds a hint to the OSErrors that are typical of a mounted bucket.

    Such a mount cannot rename or write out of order, so the hint is to save to the bucket's URL.
    """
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
    """Clear the NFS client's cached "file not found" answers for `path` and the files in it.

    Opening a folder makes the NFS client ask the server whether that folder has changed.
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
