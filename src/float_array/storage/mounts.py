"""Works around how network disks and mounted buckets differ from local disks."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The errors that a mounted bucket gives for a rename, or for a write that is out of order.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ESPIPE)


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
