"""The sizes that an engine accepts, in the units that users type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from .bundle.container import within
from .errors import AnvilError, OutOfProfileError


class Size(NamedTuple):
    rows: int  # whole clips, where a clip takes several rows
    width: int  # pixels
    height: int
    tokens: int
    frames: int = 1
    reference_tokens: int = 0


# Per axis: how a message names it, and the AnvilExport settings for its lower and upper end.
_AXES = {
    "rows": ("a batch of {}", "min_batch_size", "max_batch_size"),
    "width": ("a width of {} pixels", "min_width", "max_width"),
    "height": ("a height of {} pixels", "min_height", "max_height"),
    "tokens": ("a prompt of {} tokens", None, "max_prompt_tokens"),
    "frames": ("{} frames", "frames", "frames"),
    "reference_tokens": ("reference images of {} tokens", None, None),
}

# Of a file's values. A call is padded to the fewest rows, so those cost memory.
_LIMITS = {**dict.fromkeys(_AXES, (0, 2**31)), "rows": (1, 4096), "frames": (1, 2**20)}


def export_settings(size: Size, **others: object) -> str:
    """With all of the size, as the advice must also work on a new node, whose defaults are another."""
    settings = {"width": size.width, "height": size.height, **({"frames": size.frames} if size.frames > 1 else {})}
    return ", ".join(f"{name} = {value}" for name, value in (settings | others).items())


@dataclass(frozen=True)
class Profile:
    min: Size
    opt: Size
    max: Size

    def __post_init__(self) -> None:
        for axis, low, tuned, high in zip(Size._fields, self.min, self.opt, self.max, strict=True):
            if not low <= tuned <= high:
                what, lower, upper = _AXES[axis]
                setting, value = (lower, low) if low > tuned else (upper, high)
                raise AnvilError(
                    f"The engine is to be tuned for {what.format(tuned)}, but {setting} is {value}. "
                    f"Set {setting} so that the range includes {tuned}, or tune for a value within it."
                )

    @property
    def ranged_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis, low, high in zip(Size._fields, self.min, self.max, strict=True) if low != high)

    @property
    def has_ranged_sides(self) -> bool:
        return not {"width", "height"}.isdisjoint(self.ranged_axes)

    def require(self, size: Size) -> None:
        outside = self._axes_outside(size)
        if not outside:
            return
        problems, settings = [], {}
        for axis in outside:
            what, lower, upper = _AXES[axis]
            asked = getattr(size, axis)
            problems.append(f"{what.format(asked)} (it takes {self.span(axis)})")
            settings[(lower if asked < getattr(self.min, axis) else upper) or ""] = asked
        raise OutOfProfileError(
            f"This engine cannot run {size.width}x{size.height} with {' and '.join(problems)}.",
            "" if "" in settings else export_settings(size, **settings),
        )

    def label(self, separator: str = " to ") -> str:
        return separator.join(dict.fromkeys(f"{end.width}x{end.height}" for end in (self.min, self.max)))

    def to_json(self) -> dict[str, dict[str, int]]:
        return {"min": self.min._asdict(), "opt": self.opt._asdict(), "max": self.max._asdict()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Profile:
        def size(end: str) -> Size:
            return Size(**{axis: within(axis, value, *_LIMITS[axis]) for axis, value in data[end].items()})

        return cls(size("min"), size("opt"), size("max"))

    def _axes_outside(self, size: Size) -> list[str]:
        # Rows never count: the splitter fits any number of them.
        spans = zip(Size._fields, self.min, size, self.max, strict=True)
        return [axis for axis, low, asked, high in spans if axis != "rows" and not low <= asked <= high]

    def span(self, axis: str) -> str:
        low, high = getattr(self.min, axis), getattr(self.max, axis)
        return str(low) if low == high else f"{low} to {high}"
