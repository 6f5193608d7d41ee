"""Notices changes made directly to a network's modules, which go around ComfyUI's patch lists."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from ..arch.base import Network
from .seam import Seam

Blueprint = dict[str, tuple[type, dict[str, Any]]]


def blueprint_of(twin: Network) -> Blueprint:
    """Each module's class and plain settings."""
    return {
        name: (type(module), {key: value for key, value in vars(module).items() if _is_setting(key, value)})
        for name, module in twin.named_modules(remove_duplicate=False)
    }


class ModuleWatch:
    """A full comparison at the start of a run, and at each call a quick one that finds hooks and swapped parts."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self.reset()

    def reset(self) -> None:
        self._clean = False
        self._attributes: list[dict[str, Any]] = []
        self._attribute_count = 0
        self._hooks: list[dict[int, Any]] = []
        self._children: list[dict[str, Any]] = []
        self._children_then: list[dict[str, Any]] = []

    def changes(self, network: Network) -> list[str]:
        if self._clean and self._looks_untouched():
            return []
        modules = dict(network.named_modules(remove_duplicate=False))
        changes = [f"the removal of '{name}'" for name in self._blueprint if name not in modules]
        for name, module in modules.items():
            changes.extend(self._changes_to(name, module))
        self._clean = not changes
        self._attributes = [vars(module) for module in modules.values()]
        self._attribute_count = sum(map(len, self._attributes))
        self._hooks = [each[table] for each in self._attributes for table in ("_forward_hooks", "_forward_pre_hooks")]
        self._children = list(filter(None, map(operator.itemgetter("_modules"), self._attributes)))
        self._children_then = [dict(children) for children in self._children]
        return changes

    def _looks_untouched(self) -> bool:
        return (
            sum(map(len, self._attributes)) == self._attribute_count
            and not any(self._hooks)
            and self._children == self._children_then
        )

    def _changes_to(self, name: str, module: torch.nn.Module) -> Iterator[str]:
        where = f"'{name}'" if name else "the network"
        if name not in self._blueprint:
            yield f"the added module {where}"
            return
        expected_class, settings = self._blueprint[name]
        found_class, attributes = type(module), vars(module)
        if found_class is not expected_class and not (
            found_class.__module__ == "comfy.ops" and found_class.__name__ == expected_class.__name__
        ):
            yield f"the class {found_class.__module__}.{found_class.__qualname__} of {where}"
        if module._forward_hooks or module._forward_pre_hooks:
            yield f"a forward hook on {where}"
        for key, value in attributes.items():
            if key in settings:
                if not _is_setting(key, value) or value != settings[key]:
                    yield f"the setting {key} = {value!r:.40} of {where}"
            elif callable(value) and not isinstance(value, Seam) and callable(getattr(found_class, key, None)):
                yield f"the replaced method '{key}' of {where}"


def _is_setting(key: str, value: Any) -> bool:
    if key.startswith(("_", "comfy_")) or key == "training":
        return False
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, bool | int | float | str) for item in items)
