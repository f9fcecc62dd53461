"""Waits for another library's queue of work, which offers no callback."""

from float_array._runtime.serial_queue import SerialQueue

# `watch(wait, *args)` is a cell of a call that blocks. They take turns, on one thread.
watch = SerialQueue().run
