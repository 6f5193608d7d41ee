"""What ran where in one sampler, and why."""

import logging
from collections import Counter

from ..feedback import Status, log

WORK, ON_ENGINES = "work", "work on engines"
_SLOW, _FAST = "its nanoseconds in PyTorch", "its nanoseconds on engines"


class Report:
    def __init__(self, status: Status, backend: str) -> None:
        self._status, self._backend = status, backend
        self.counts: Counter[str] = Counter()
        self._blocks: dict[str, list[str]] = {}  # by their reason for running in PyTorch

    @property
    def share(self) -> float:
        return self.counts[ON_ENGINES] / max(self.counts[WORK], 1)

    def on_engines(self, work: int, seconds_in_pytorch: float, seconds: float) -> None:
        self.counts[ON_ENGINES] += work
        self.counts[_SLOW] += round(seconds_in_pytorch * 1e9)
        self.counts[_FAST] += round(seconds * 1e9)

    def in_pytorch(self, block: str, reason: str) -> None:
        if block not in self._blocks.setdefault(reason, []):
            self._blocks[reason].append(block)
            log(f"{block} runs in PyTorch. {reason}", logging.WARNING)

    def announce(self, text: str) -> None:
        self._status.announce(text)

    def reasons(self) -> str:
        return " ".join(f"In PyTorch: {', '.join(blocks)}. {reason}" for reason, blocks in self._blocks.items())

    def show_progress(self) -> None:
        route = f"on engines, with {self._backend}" if self.share else "in PyTorch"
        self._status.show(f"Running {route}. {self.reasons()}".strip())

    def conclude(self) -> None:
        if self.share:
            percent = 100 if self.share == 1 else min(max(round(100 * self.share), 1), 99)
            speed = f"which measured {self.counts[_SLOW] / self.counts[_FAST]:.2f}x PyTorch's speed"
            text = f"{percent}% of the blocks' work ran on engines, {speed}, with {self._backend}."
        else:
            text = "Nothing ran on engines."
        self._status.announce(f"{text} {self.reasons()}".strip())
