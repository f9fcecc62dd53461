"""The errors of background work, which are passed to readers, or logged if nobody reads them."""

import logging
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from traceback import walk_tb

from float_array._runtime.pool import finish
from float_array._runtime.process_hooks import after_fork, at_exit

log = logging.getLogger("float_array")


class Failure:
    """The error of a failed cell, shared by all the cells that depend on that cell.

    If no reader has seen the error when this object is freed or the process exits, it is logged.
    """

    __slots__ = ("__weakref__", "error", "seen", "traceback")

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.seen = isinstance(error, CancelledError)
        _drop_locals(error)
        _failures.add(self)

    def read(self) -> BaseException:
        """Mark the error as seen, and return it with its original traceback.

        The traceback is restored because each `raise` would otherwise make it longer.
        """
        self.seen = True
        return self.error.with_traceback(self.traceback)

    def report(self) -> None:
        if not self.seen:
            log.error("Background work failed, and nobody read its result.", exc_info=self.read())

    __del__ = report


def _drop_locals(first: BaseException) -> None:
    """Clear the local variables in an error's tracebacks, so that failed work frees its inputs."""
    errors: list[BaseException | None] = [first]
    visited = set()
    while errors:
        error = errors.pop()
        if error is None or id(error) in visited:
            continue
        visited.add(id(error))
        errors += [error.__cause__, error.__context__]
        if isinstance(error, BaseExceptionGroup):
            errors += error.exceptions
        if isinstance(error, AttributeError):
            error.obj = None
        for frame, _ in walk_tb(error.__traceback__):
            # Clearing the frame of a suspended generator would close the generator.
            if not frame.f_code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
                with suppress(RuntimeError):  # the frame is still running
                    frame.clear()


_failures: weakref.WeakSet[Failure] = weakref.WeakSet()


@at_exit
def _report_at_exit() -> None:
    finish()
    for failure in list(_failures):
        failure.report()


@after_fork
def _leave_to_parent() -> None:
    """Keep a forked child from logging the failures that its parent will log."""
    for failure in list(_failures):
        failure.seen = True
