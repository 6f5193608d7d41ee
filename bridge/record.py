"""What one of the pack's nodes did in one prompt. The page and API clients both read it as JSON."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..runtime.wording import duration, plain

WORK, ON_ENGINES, UNTIMED = "work", "work on engines", "whole calls on engines that have no timing"
REPLAYED = "whole calls in a CUDA graph"
IN_PYTORCH_NS, ON_ENGINES_NS = "its nanoseconds in PyTorch", "its nanoseconds on engines"
_RATIO = re.compile(r"[\d.]+(?= times as long)")


@dataclass
class Record:
    counts: Counter[str] = field(default_factory=Counter)
    backend: str = ""
    build_seconds: float = 0.0
    speed_at_export: str = ""
    doing: str = ""
    error: str = ""
    used_by: str | None = None  # the node that was running at the latest change
    stop: str = ""  # why that node did not finish
    is_idle: bool = False  # ComfyUI had its output already, and nothing used it
    reasons: dict[str, list[str]] = field(default_factory=dict)  # each with the parts that it kept in PyTorch
    notes: dict[str, bool] = field(default_factory=dict)  # True for a warning

    def to_json(self) -> dict[str, Any]:
        """The speed-up and the time saved cover the calls that were timed both ways, and are None without any."""
        slow, fast, work = self.counts[IN_PYTORCH_NS], self.counts[ON_ENGINES_NS], self.counts[WORK]
        is_timed = slow > 0 and fast > 0
        speed_up, saved = (slow / fast, (slow - fast) / 1e9) if is_timed else (None, None)
        share = 1 - self.counts[ON_ENGINES] / work if work else 1.0 if self.reasons else None
        rows, is_partial = {}, bool(share or self.reasons)
        if speed_up is not None and saved is not None:
            where = " with a CUDA graph" if self.counts[REPLAYED] else " in the part on engines" * is_partial
            rows["Speed-up"] = self.speed_at_export or f"{speed_up:.2f}x{where}"
            scope = ", in the calls that were timed" * bool(self.counts[UNTIMED])
            rows["Time saved" if saved >= 0 else "Time lost"] = f"about {duration(abs(saved))}{scope}"
        elif self.counts[ON_ENGINES] or self.speed_at_export:
            rows["Speed-up"] = self.speed_at_export or "not measured, as PyTorch did not run beside it"
            if self.counts[ON_ENGINES] and self.speed_at_export:
                rows["Time saved"] = "not known, as this run's calls differ from that one"
        if self.build_seconds:
            runs = math.ceil(self.build_seconds / saved) if saved and saved > 0 else 0
            rows["Build"] = duration(self.build_seconds) + f", repaid in {runs:,} such runs" * (runs > 1)
        elif is_timed:
            rows["Build"] = "none was needed"
        if share is not None:
            rows["In PyTorch"] = f"{'under 1' if is_partial and share < 0.01 else percent(share)}% of the work"
        if self.counts[ON_ENGINES] and self.backend:
            rows["Backend"] = self.backend
        state, headline = self._verdict(share, speed_up)
        return {
            "state": state,
            "headline": plain(headline),
            "rows": rows,
            "notes": list(map(plain, [*reason_lines(self.reasons), *self.notes])),
            "speed_up": speed_up,
            "seconds_saved": saved,
            "build_seconds": self.build_seconds,
            "pytorch_share": share,
        }

    def _verdict(self, share: float | None, speed_up: float | None) -> tuple[str, str]:
        if self.error:
            return "failed", self.error
        if self.stop:
            return "stopped", self.stop
        if self.doing:
            return "working", self.doing
        if share or self.reasons:
            return ("pytorch", "Nothing ran on engines.") if share == 1 else ("partial", "Ran partly in PyTorch.")
        if speed_up is not None and round(speed_up, 2) < 1:
            return "warning", "Ran on engines, which are slower than PyTorch here."
        state = "warning" if any(self.notes.values()) else "idle" if self.is_idle else "success"
        if self.is_idle:
            return state, "Nothing ran here this time."
        if share == 0 or self.build_seconds:
            return state, "Ran on engines." if share == 0 else "Built."
        return state, "Ready." if state == "success" else "Nothing was built or run here."


def reason_lines(reasons: dict[str, list[str]]) -> list[str]:
    """Reasons that differ only in a measured ratio share a line."""
    groups: dict[str, list[str]] = {}
    for reason in reasons:
        groups.setdefault(_RATIO.sub("", reason), []).append(reason)
    lines = []
    for alike in groups.values():
        parts = dict.fromkeys(part for reason in alike for part in reasons[reason])
        ratios = sorted(_RATIO.findall(" ".join(alike)), key=float)
        span = " to ".join(dict.fromkeys(ratios[:1] + ratios[-1:]))
        lines.append(f"In PyTorch: {', '.join(parts)}. {_RATIO.sub(span, alike[0])}")
    return lines


def percent(share: float) -> int:
    """0 and 100 only for none and all."""
    return round(100 * share) if share in (0, 1) else min(max(round(100 * share), 1), 99)
