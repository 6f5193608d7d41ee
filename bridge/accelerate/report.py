"""What ran where in one sampler, and why."""

import logging

from ..feedback import Status, log


class Report:
    def __init__(self, status: Status, backend: str) -> None:
        self._status, self._backend = status, backend
        self.work = self.work_on_engines = 0
        self._seconds = [0.0, 0.0]  # of what ran on engines: as measured in PyTorch, and on them
        self._blocks: dict[str, list[str]] = {}  # by their reason for running in PyTorch

    @property
    def share(self) -> float:
        return self.work_on_engines / max(self.work, 1)

    def on_engines(self, work: int, seconds_in_pytorch: float, seconds: float) -> None:
        self.work_on_engines += work
        self._seconds[0] += seconds_in_pytorch
        self._seconds[1] += seconds

    def in_pytorch(self, block: str, reason: str) -> None:
        if block not in self._blocks.setdefault(reason, []):
            self._blocks[reason].append(block)
            log(f"{block} runs in PyTorch. {reason}", logging.WARNING)

    def announce(self, text: str) -> None:
        self._status.announce(text)

    def reasons(self) -> str:
        return " ".join(f"In PyTorch: {', '.join(blocks)}. {reason}" for reason, blocks in self._blocks.items())

    def show_progress(self) -> None:
        route = f"on engines, with {self._backend}" if self.work_on_engines else "in PyTorch"
        self._status.show(f"Running {route}. {self.reasons()}".strip())

    def conclude(self) -> None:
        if self.work_on_engines:
            percent = 100 if self.share == 1 else min(max(round(100 * self.share), 1), 99)
            speed = f"which measured {self._seconds[0] / self._seconds[1]:.2f}x PyTorch's speed"
            text = f"{percent}% of the blocks' work ran on engines, {speed}, with {self._backend}."
        else:
            text = "Nothing ran on engines."
        self._status.announce(f"{text} {self.reasons()}".strip())
