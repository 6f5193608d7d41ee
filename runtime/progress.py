"""Progress reports. A callback cancels the work by raising."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
_REPORT_SECONDS = 0.1

OnProgress = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """For callers with no progress bar and no Cancel button."""


def part_of(on_progress: OnProgress, start: float, end: float) -> OnProgress:
    """Map one stage's 0..1 to its share of the whole job."""
    return lambda fraction: on_progress(start + (end - start) * fraction)


def side_by_side(jobs: Sequence[Callable[[OnProgress], T]], workers: int, on_progress: OnProgress) -> list[T]:
    """Progress is reported from this thread. If that or a job raises, the other jobs stop at their next report."""
    if workers == 1:
        return [job(part_of(on_progress, at / len(jobs), (at + 1) / len(jobs))) for at, job in enumerate(jobs)]
    fractions, has_ended = [0.0] * len(jobs), threading.Event()

    def run(at: int) -> T:
        def report(fraction: float) -> None:
            if has_ended.is_set():
                raise futures.CancelledError
            fractions[at] = fraction

        report(0)
        return jobs[at](report)

    with futures.ThreadPoolExecutor(workers) as pool:
        try:
            started = [pool.submit(run, at) for at in range(len(jobs))]
            pending = set(started)
            while pending:
                done, pending = futures.wait(pending, _REPORT_SECONDS, futures.FIRST_EXCEPTION)
                for each in done:
                    each.result()
                on_progress(sum(fractions) / len(jobs))
            return [each.result() for each in started]
        finally:
            has_ended.set()
