"""Sending signals in tests, on Windows too."""

import signal
import sys
import threading
from pathlib import Path

from tests.platforms import WINDOWS

TERMINATE = signal.SIGBREAK if WINDOWS else signal.SIGTERM

# On Windows, a signal from outside would go to every process of the console. So the command watches
# for a file, and raises the signal on another thread, which is how Windows delivers it.
_WATCHING = """
import os, signal, sys, threading, time
from float_array.cli.main import main
def watch():
    while True:
        for number in (signal.SIGINT, signal.SIGBREAK):
            if os.path.exists(f"signal-{number}-for-{os.getpid()}"):
                return signal.raise_signal(number)
        time.sleep(0.02)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=watch, daemon=True).start()
sys.exit(main())
"""
COMMAND = [sys.executable, *(["-c", _WATCHING] if WINDOWS else ["-m", "float_array"])]


def signal_command(process, number):
    """Send a signal to a process that runs `COMMAND` in the current folder."""
    if WINDOWS:
        Path(f"signal-{number}-for-{process.pid}").touch()
    else:
        process.send_signal(number)


def signal_main_thread(number=signal.SIGINT):
    """Send a signal to the main thread of this process, from another thread."""
    if WINDOWS:
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident, number)
