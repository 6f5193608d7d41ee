"""What ran where in one sampler or one call of a node, and why. It adds up in the node's record of the prompt."""

import functools
import logging
import re
import time
from collections import Counter

from ...export.authors import titled
from ..feedback import Status, log
from ..record import IN_PYTORCH_NS, ON_ENGINES, ON_ENGINES_NS, WORK, percent, reason_lines

__all__ = ["ON_ENGINES", "WORK", "Report", "title_of"]


def title_of(module: object) -> str:
    """Its class in plain words, as in 'the double stream block'."""
    words = re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*", type(module).__name__)
    return " ".join(["the", *(word if word.isupper() else word.lower() for word in words)])


class Report:
    """Counting touches only `counts`. The record is brought up to date by the methods that say something."""

    def __init__(self, status: Status, backend: str) -> None:
        self._status, self._backend = status, backend
        self.counts: Counter[str] = Counter()
        self._recorded: Counter[str] = Counter()
        self._blocks: dict[str, list[str]] = {}  # by their reason for running in PyTorch
        self._titled = functools.cache(titled)  # it walks the prompt, and a patched block reports at each call
        self._building_since = 0.0

    @property
    def share(self) -> float:
        return self.counts[ON_ENGINES] / max(self.counts[WORK], 1)

    def on_engines(self, work: int, seconds_in_pytorch: float = 0.0, seconds: float = 0.0) -> None:
        """The seconds are those measured for such a call, both or neither."""
        self.counts[ON_ENGINES] += work
        self.counts[IN_PYTORCH_NS] += round(seconds_in_pytorch * 1e9)
        self.counts[ON_ENGINES_NS] += round(seconds * 1e9)
        if self._building_since:
            self._record("Running.")

    def in_pytorch(self, block: str, reason: str) -> None:
        is_new = block not in self._blocks.setdefault(reason := self._titled(reason), [])
        if is_new:
            self._blocks[reason].append(block)
            log(f"{block[0].upper()}{block[1:]} runs in PyTorch. {reason}", logging.WARNING)
        if is_new or self._building_since:
            self._record("Running.")

    def announce(self, text: str) -> None:
        """Of tracing, building or checking. The time until the next result counts as the build's."""
        log(text)
        self._record(text)
        self._building_since = time.perf_counter()

    def reasons(self) -> str:
        return " ".join(reason_lines(self._blocks))

    def show_progress(self) -> None:
        self._record("Running.")

    def conclude(self) -> None:
        """Also after an error or Cancel."""
        self._record("")
        slow, fast = self.counts[IN_PYTORCH_NS], self.counts[ON_ENGINES_NS]
        speed = f", which measured {slow / fast:.2f}x PyTorch's speed" if slow and fast else ""
        text = f"{percent(self.share)}% of the blocks' work ran on engines{speed}, with {self._backend}."
        log(f"{text if self.share else 'Nothing ran on engines.'} {self.reasons()}".strip())

    def _record(self, doing: str) -> None:
        with self._status.record() as record:
            record.counts.update(self.counts)
            record.counts.subtract(self._recorded)
            record.backend, record.doing = self._backend, doing
            if self._building_since:
                record.build_seconds += time.perf_counter() - self._building_since
            for reason, blocks in self._blocks.items():
                record.reasons[reason] = list(dict.fromkeys([*record.reasons.get(reason, ()), *blocks]))
        self._recorded, self._building_since = self.counts.copy(), 0.0
