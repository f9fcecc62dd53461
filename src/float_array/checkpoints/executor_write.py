"""Files of a save, computed and written by an executor's workers."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from float_array._runtime.cell import join
from float_array._runtime.futures import follow
from float_array.storage.store import Transaction
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.workers.lazy_pickle import LazyPickle
from float_array.workers.submit import submit


def write_remotely(
    executor: Executor,
    draft: Transaction,
    files: Iterable[tuple[str, FileWriter, int]],
    advance: ProgressCallback,
) -> None:
    """Write each name's content, and wait for all. `advance` hears its count as it is finished."""
    cells = []
    try:
        for name, content, count in files:
            if (write := draft.delegate(name)) is None:
                draft.write(name, content, advance)
                continue
            cells.append(
                cell := follow(submit(_write, write, LazyPickle(content), executor=executor))
            )
            cell.subscribe(lambda ended, n=count: ended.failure or advance(n))  # type: ignore[misc]
        if (everything := join(cells)) is not None:
            everything.result()
    except BaseException:
        for cell in cells:
            cell.cancel()
            # One that is running will fail as its file goes, and that is no news.
            cell.subscribe(lambda ended: ended.failure and ended.failure.read())
        raise


def _write(write: Callable[[FileWriter], None], recipe: LazyPickle) -> None:
    """Runs on a worker. A second try, after a worker was killed, writes the same bytes again."""
    write(recipe.open())
