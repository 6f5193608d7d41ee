"""Tells whether a weight's patches are the same as before, without looking at their values."""

from collections.abc import Sequence
from typing import Any


class PatchStack:
    """Equal for the same tensors at the same strengths, even in new adapter objects, as a rerun LoRA node makes."""

    def __init__(self, patches: Sequence[Any]) -> None:
        self.patches = list(patches)  # also keeps each id in the key from being reused
        self._key = _key(self.patches)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PatchStack) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _key(value: Any) -> object:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if type(value).__module__.startswith("comfy.weight_adapter."):
        return type(value), _key(value.weights)
    return "object", id(value)
