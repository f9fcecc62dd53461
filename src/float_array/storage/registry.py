"""Maps a path or URL to its store. To add a store, add its URL scheme to `STORES`."""

import os
import re
from collections.abc import Callable

from float_array.errors import FormatError
from float_array.storage.local_store import LOCAL
from float_array.storage.remote.http import locate_http
from float_array.storage.remote.huggingface import locate_on_hub
from float_array.storage.remote.object_store import locate_in_bucket
from float_array.storage.remote.obstore_client import Options
from float_array.storage.store import Location


def _locate_file_url(url: str) -> Location:
    if match := re.match(r"file://(localhost)?(?=/)", url):
        from urllib.request import url2pathname  # slow to import

        return Location(LOCAL, url2pathname(url[match.end() :]))
    raise _unknown_scheme_error("file")


STORES: dict[str, Callable[[str], Location]] = {
    "file": _locate_file_url,
    "hf": locate_on_hub,
    "s3": locate_in_bucket,
    "gs": locate_in_bucket,
    "az": locate_in_bucket,
    "http": locate_http,
    "https": locate_http,
}


def locate(
    path: str | os.PathLike[str], options: Options | None = None, download: bool | None = None
) -> Location:
    """Return the store and path that a user's path or URL means.

    Raise FormatError if no store handles the URL's scheme.
    """
    text = os.path.expanduser(path)
    # Also match a single slash, because pathlib turns "s3://" into "s3:/". One letter is a drive.
    match = re.match(rf"([a-zA-Z][\w+.:-]+):[/{re.escape(os.sep)}](/?)", text)
    if not match or (not match[2] and os.path.isdir(f"{match[1]}:")):
        return Location(LOCAL, text)
    if not match[2] or match[1] not in STORES:
        raise _unknown_scheme_error(match[1])
    store, text = STORES[match[1]](text)
    return Location(store.using(options or {}, download), text)


def _unknown_scheme_error(scheme: str) -> FormatError:
    # The rest of a URL may hold a password or a signature, so it is not quoted.
    return FormatError(
        f"{scheme}:// is not a supported URL scheme. Use a local path, or a string "
        f"that starts with {' or '.join(f'{known}://' for known in STORES)}."
    )
