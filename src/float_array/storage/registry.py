"""Which store a path leads to. A new store is one file and one row."""

import os
import re
from collections.abc import Callable
from urllib.parse import unquote

from float_array.errors import FormatError
from float_array.storage.local_store import LOCAL
from float_array.storage.remote.http import on_web
from float_array.storage.remote.huggingface import on_hub
from float_array.storage.remote.object_store import in_bucket
from float_array.storage.remote.options import Options
from float_array.storage.store import Location


def _in_file_system(url: str) -> Location:
    if match := re.match(r"file://(localhost)?(?=/)", url):
        return Location(LOCAL, unquote(url[match.end() :]))
    raise _nowhere("file")


STORES: dict[str, Callable[[str], Location]] = {
    "file": _in_file_system,
    "hf": on_hub,
    "s3": in_bucket,
    "gs": in_bucket,
    "az": in_bucket,
    "http": on_web,
    "https": on_web,
}


def locate(
    path: str | os.PathLike[str], options: Options | None = None, download: bool | None = None
) -> Location:
    """Raises FormatError for the URL of a place that no store serves."""
    text = os.path.expanduser(path)
    # pathlib makes one slash of the two.
    match = re.match(r"([a-zA-Z][\w+.:-]+):/(/?)", text)
    if not match or (not match[2] and os.path.isdir(f"{match[1]}:")):
        return Location(LOCAL, text)
    if not match[2] or match[1] not in STORES:
        raise _nowhere(match[1])
    store, text = STORES[match[1]](text)
    return Location(store.using(options or {}, download), text)


def _nowhere(scheme: str) -> FormatError:
    # The rest of a URL may hold a password or a signature.
    return FormatError(
        f"{scheme}:// is no place that can be read or saved to. Use a local path, or a string "
        f"that starts with {' or '.join(f'{known}://' for known in STORES)}."
    )
