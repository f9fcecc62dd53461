"""New files for a bucket. Each goes up in parts as it is made, and appears whole or not at all."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from float_array._runtime import lifetime
from float_array.storage.bytes import Held
from float_array.storage.client import explained
from float_array.storage.content import Advance, Content, Verbatim
from float_array.storage.ranges import Route
from float_array.storage.store import Draft, Store

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000, and a content may be a little larger than it says
_SENDING_BYTES = 32 << 20
_CHECK_SECONDS = 1.0  # between a worker's looks at whether its shard is still wanted


class Uploads(Draft):
    """An upload is left open, and publishing ends it.

    But an open one holds its last part. So a shard, which has a vacant name that no reader looks
    for, is ended at once. That takes the folder's turn, from the choice of its name on.
    """

    def __init__(self, store: Store, folder: str, route: Route) -> None:
        super().__init__(store, folder)
        self._route, self._process = route, lifetime.process
        self._open: dict[str, Any] = {}
        self._turn = ExitStack()
        self._taken: set[str] | None = None
        self._shards: set[str] = set()
        self._unclaimed: list[str] = []  # shards that no index may name yet

    def __exit__(self, *_: object) -> None:
        if self._process is not lifetime.process:
            return
        with self._turn:
            while self._open:
                with suppress(Exception):  # the store's own rules must see to it then
                    self._open.popitem()[1].__exit__(InterruptedError, InterruptedError(), None)
            if self._unclaimed:
                with suppress(OSError), self.store.locked(self.folder):  # or the next save does
                    self.store.remove(*map(self.final, self._unclaimed))

    def vacant(self, name: str, delegated: bool = False) -> str:
        if self._taken is None:
            self._turn.enter_context(self.store.locked(self.folder))
            self._taken = set(self.store.names(self.folder) or ())
        # A worker may outlive its save, and must not then replace a later one's shard.
        self._shards.add(name := self.spare(name) if delegated or name in self._taken else name)
        return name

    def write(self, name: str, content: Content, advance: Advance = lambda _: None) -> None:
        path = self.final(name)
        client, key = self._route(path)
        part = max(_PART_BYTES, content.size // _MOST_PARTS)
        self._open[name] = writer = client.call(
            path,
            "open_writer",
            key,
            buffer_size=part,
            max_concurrency=max(2, _SENDING_BYTES // part),
        )
        stream: Any = SimpleNamespace(write=partial(_send, path, writer), flush=lambda: None)
        content.write(stream, advance)
        if name in self._shards:
            with self.store.locked(self.folder):
                self._unclaimed.append(name)
                self._end(name)

    def delegate(self, name: str) -> Callable[[Content], None] | None:
        if name not in self._shards:
            return None  # the end of its upload is the commit
        self.write(name, Verbatim(Held(b"")))  # tells the worker that its shard is still wanted
        return partial(_upload_in_place, self.store, self.final(name), self._route)

    def _end(self, name: str) -> None:
        explained(self.final(name), self._open[name].close)
        del self._open[name]

    def publish(self, *names: str) -> None:
        for name in names:
            if name in self._shards:
                self._unclaimed.remove(name)
            else:
                self._end(name)


def _upload_in_place(store: Store, path: str, route: Route, content: Content) -> None:
    folder, name = os.path.split(path)

    due = 0.0

    def check_if_due(_: int) -> None:
        if time.monotonic() >= due:
            check()

    def check() -> None:
        nonlocal due
        due = time.monotonic() + _CHECK_SECONDS
        if store.version(path) is None:
            raise FileNotFoundError(
                errno.ENOENT,
                f"The save was given up, or the worker on {os.uname().nodename} reaches another "
                "store, since it does not find",
                path,
            )

    with Uploads(store, folder, route) as draft:
        check()
        draft.write(name, content, check_if_due)
        check()
        draft.publish(name)


def _send(path: str, writer: Any, content: Any) -> int:
    view = memoryview(content)
    view = view.cast("B") if view.nbytes else memoryview(b"")
    for at in range(0, len(view), _PART_BYTES):  # or all of it would be copied at once
        # obstore keeps the buffer and sends it later, when the caller may have filled it again.
        explained(path, writer.write, bytes(view[at : at + _PART_BYTES]))
    return len(view)
