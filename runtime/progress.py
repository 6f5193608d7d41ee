"""Progress reports. A callback cancels the work by raising."""

from collections.abc import Callable

OnProgress = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """For callers with no progress bar and no Cancel button."""


def part_of(on_progress: OnProgress, start: float, end: float) -> OnProgress:
    """Map one stage's 0..1 to its share of the whole job."""
    return lambda fraction: on_progress(start + (end - start) * fraction)
