"""The read-only store for `http://` and `https://` URLs."""

from base64 import b64encode
from urllib.parse import unquote, urlsplit

from float_array.errors import FormatError
from float_array.storage.remote.base import RemoteStore, file_not_found
from float_array.storage.remote.obstore_client import (
    Client,
    client_for,
    with_headers,
    without_secrets,
)
from float_array.storage.store import Location


def locate_http(url: str) -> Location:
    """Return the location of an HTTP URL. Its path omits the login and the query string."""
    store = HttpStore(url)
    return Location(store, store.path)


class HttpStore(RemoteStore):
    """The files on one web server.

    The login and the query string of `url` are sent with every request. They are not part of the
    store's paths, so that no message shows them.
    """

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        login, _, host = parts.netloc.rpartition("@")
        if not host:
            raise FormatError(f"{without_secrets(url)} has no valid host name. Check the URL.")
        self._root = f"{parts.scheme}://{host}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._login = unquote(login if ":" in login or not login else f"{login}:")
        self.path, self._encoded = self._root + unquote(parts.path), self._root + parts.path

    def client_and_key(self, path: str) -> tuple[Client, str]:
        if not path.startswith(f"{self._root}/"):
            raise file_not_found(path)
        options = self.options
        if self._login:
            login = b64encode(self._login.encode()).decode()
            options = with_headers(options, {"authorization": f"Basic {login}"})
        if path == self.path != self._encoded:  # a signature covers the exact percent-encoding
            return client_for(self._encoded + self._query, options), ""
        return client_for(f"{self._root}/{self._query}", options), path[len(self._root) + 1 :]
