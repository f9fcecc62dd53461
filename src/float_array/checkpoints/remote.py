"""Files of a save, computed and written by an executor's workers on a shared file system."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor

from float_array._runtime.cell import join
from float_array._runtime.futures import follow
from float_array.storage.content import Advance, Content
from float_array.storage.local import sync_file
from float_array.storage.mapping import Descriptor
from float_array.workers.recipes import Recipe
from float_array.workers.submit import submit


def write_remotely(
    executor: Executor, plans: Mapping[str, Content], counts: list[int], advance: Advance
) -> None:
    """Fill the staged, empty files whose paths are the keys of `plans`, and wait for all.

    `advance` hears the count of each file as it is finished.
    """
    cells = []
    try:
        for (path, plan), count in zip(plans.items(), counts, strict=True):
            cells.append(cell := follow(submit(_write, path, Recipe(plan), executor=executor)))
            cell.subscribe(lambda ended, n=count: ended.failure or advance(n))  # type: ignore[misc]
        if (everything := join(cells)) is not None:
            everything.result()
    except BaseException:
        for cell in cells:
            cell.cancel()
            # One that is running will fail as its file goes, and that is no news.
            cell.subscribe(lambda ended: ended.failure and ended.failure.read())
        raise


def _write(path: str, recipe: Recipe) -> None:
    """Runs on a worker. A second try, after a worker was killed, writes the same bytes again."""
    try:
        file = Descriptor(os.open(path, os.O_WRONLY))  # never creates: the save may have given up
    except FileNotFoundError as error:
        error.add_note(f"The worker on {os.uname().nodename} must see the folder at the same path.")
        raise
    recipe.open().fill(file.fd, lambda _: os.stat(path))  # and stops if it does so later
    sync_file(file.fd)
    file.close()
