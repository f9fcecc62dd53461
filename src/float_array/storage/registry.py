"""Maps a path or URL to its store. To add a store, add its URL scheme to `STORES`."""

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


def _locate_file_url(url: str) -> Location:
    if match := re.match(r"file://(localhost)?(?=/)", url):
        return Location(LOCAL, unquote(url[match.end() :]))
    raise _unknown_scheme_error("file")


STORES: dict[str, Callable[[str], Location]] = {
    "file": _locate_file_url,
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
    """Return the store and path that a user's path or URL means.

    Raise FormatError if no store handles the URL's scheme.
    """
    text = os.path.expanduser(path)
    # Also match a single slash, because pathlib turns "s3://" into "s3:/".
    match = re.match(r"([a-zA-Z][\w+.:-]+):/(/?)", text)
    if not match or (not match[2] and os.path.isdir(f"{match[1]}:")):
        return Location(LOCAL, text)
    if not match[2] or match[1] not in STORES:
        raise _unknown_scheme_error(match[1])
    store, text = STORES[match[1]](text)
    return Location(store.using(options or {}, download), text)


def _unknown_scheme_error(scheme: str) -> FormatError:
    # The rest of a URL may hold a password or a signature, so it is not quoted.
    return FormatError(
        f"{scheme}:// is no place that can be read or saved to. Use a local path, or a string "
        f"that starts with {' or '.join(f'{known}://' for known in STORES)}."
    )
