"""Gets several subgraphs ready side by side. TensorRT-RTX builds each, and compiles its kernels, on one core."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures

from ..cache import DiskCache
from ..engine import Backend
from .graph import Sizes
from .subgraph import Launch, Subgraph

_MOST_THREADS = 8
_POLL_SECONDS = 0.1


def launchers_for(
    subgraphs: Sequence[Subgraph],
    backend: Backend,
    cache: DiskCache,
    ends: Callable[[], Sequence[Sizes]],
    sizes: Sizes,
    while_waiting: Callable[[bool], None],
) -> dict[Subgraph, futures.Future[Launch]]:
    """All have ended, each with its launcher or its error.

    `while_waiting` runs on this thread, is told whether a plan had to be built, and cancels the work by raising.
    """
    has_built, is_cancelled, searching = threading.Event(), threading.Event(), threading.Lock()
    turns = {each.key: threading.Lock() for each in subgraphs}  # equal graphs share their plan and their kernels

    def progress(fraction: float) -> None:
        has_built.set()
        if is_cancelled.is_set():
            raise futures.CancelledError

    def found_ends() -> Sequence[Sizes]:
        with searching:  # or each thread would work them out
            return ends()

    def launcher(subgraph: Subgraph) -> Launch:
        with turns[subgraph.key]:
            return subgraph.launcher(backend, cache, found_ends, sizes, progress)

    threads = 1 if backend.times_kernels else min(os.cpu_count() or 1, _MOST_THREADS)
    with futures.ThreadPoolExecutor(threads) as pool:
        try:
            # The largest first, as it would otherwise finish last and alone.
            made = {each: pool.submit(launcher, each) for each in sorted(subgraphs, key=lambda e: -len(e.graph))}
            while True:
                waiting = futures.wait(made.values(), _POLL_SECONDS).not_done
                while_waiting(has_built.is_set())
                if not waiting:
                    return made
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)
