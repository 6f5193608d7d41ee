"""Variants may get ready side by side, but each is timed alone."""

import contextlib
import threading
from collections.abc import Iterator

import psutil

_turn = threading.Lock()


@contextlib.contextmanager
def alone(pid: int) -> Iterator[None]:
    """Suspends every process that this one has started, except for `pid` and its own."""
    with _turn, contextlib.ExitStack() as resuming:
        spared = family_of(pid)
        for process in psutil.Process().children(recursive=True):
            if process not in spared:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    resuming.callback(_resume, process)
        yield


def family_of(pid: int) -> list[psutil.Process]:
    """On Windows, a virtual environment's python.exe only starts the real server."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:  # its next prompt reports that
        return []


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
