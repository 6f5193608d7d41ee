"""Notices changes made directly to a network's modules, classes or functions, which go around ComfyUI's patch lists."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

import comfy.ops
import torch

from ..arch.base import Network
from ..export.meta_model import Blueprint, is_setting, weights_of
from ..export.trace.functions import Binding, origin, reached_by
from .load.forward_override import ForwardOverride
from .unsupported import named

MethodsOf = Callable[[type], set[str]]
TracedNames = Callable[[], set[str] | None]  # None stands for all
WEIGHT_FUNCTIONS = ("weight_function", "bias_function")  # that ComfyUI's layers apply at each call


class ModuleWatch:
    """A full comparison is slow, so it is repeated only when a quick one finds that something has changed."""

    def __init__(
        self,
        blueprint: Blueprint,
        placeholders: Iterable[tuple[str, torch.Tensor]] = (),
        traced_names: TracedNames = lambda: None,
    ) -> None:
        """`placeholders` are the weights of a network whose real weights are in the engine.

        `traced_names` may be slow. It is asked only about replaced functions, which do no harm outside the engine.
        """
        self._blueprint, self._placeholders, self._traced_names = blueprint, dict(placeholders), traced_names
        self._harmless: list[tuple[str, str]] = []
        self._root: _Snapshot | None = None
        self._rest: _Snapshot | None = None

    def reset(self) -> None:
        self._root = self._rest = None

    def changes_before_launch(self, network: Network) -> list[str]:
        """Once the network has been found clean, only its outermost module, which decides whether an engine runs."""
        return [] if self._root is not None and self._root.still_holds() else self.changes(network)

    @contextlib.contextmanager
    def checked_after(self, network: Network, refuse: Callable[[list[str]], None]) -> Iterator[None]:
        """The thousands of other modules, while the GPU works. A change voids the launch's result, or its error."""
        try:
            yield
        finally:
            if self._rest is None or not self._rest.still_holds():
                refuse(self.changes(network))

    def changes(self, network: Network) -> list[str]:
        self.reset()
        modules = dict(network.named_modules(remove_duplicate=False))
        classes = {base for module in modules.values() for base in type(module).__mro__} - {torch.nn.Module, object}
        changes = [f"the removal of '{name}'" for name in self._blueprint if name not in modules]
        methods_of = functools.cache(_methods_of)  # for this comparison only, as a class can gain methods
        for name, module in modules.items():
            changes.extend(self._changes_to(name, module, methods_of))
        if self._placeholders:
            found = {name: getattr(weight, "lent_for", weight) for name, weight in weights_of(network).items()}
            changes += [
                f"the change to '{name}'" for name, own in self._placeholders.items() if found.get(name) is not own
            ]
            changes += [
                f"the {key} of '{name}'"
                for name, module in modules.items()
                for key in WEIGHT_FUNCTIONS
                if vars(module).get(key)
            ]
        changes.extend(sorted(change for cls in classes for change in rewritten_methods(cls)))
        functions = _functions_of(classes)
        changes = changes or self._replacements(functions)
        if not changes:
            snapshot = _PlaceholderSnapshot if self._placeholders else _Snapshot
            self._root = snapshot({"": modules.pop("")}, set(), self._blueprint, methods_of)
            self._rest = snapshot(modules, classes, self._blueprint, methods_of)
            self._rest.follow(functions)
        return changes

    def _replacements(self, functions: Iterable[Binding]) -> list[str]:
        replaced = [each for each in functions if each.is_replaced]
        if not replaced or (found := [(str(each), origin(each.value)) for each in replaced]) == self._harmless:
            return []
        names = self._traced_names()
        traced = [each for each in replaced if names is None or each.name in names]
        self._harmless = [] if traced else found
        return [
            f"the function {each} as replaced by {origin(each.value)} "
            "(to undo that, take out its node or disable its pack, and restart ComfyUI)"
            for each in traced
        ]

    def _changes_to(self, name: str, module: torch.nn.Module, methods_of: MethodsOf) -> Iterator[str]:
        where = f"'{name}'" if name else "the network"
        if name not in self._blueprint:
            yield f"the added module {where}"
            return
        expected_class, settings = self._blueprint[name]
        found_class = type(module)
        is_comfys_layer = found_class.__module__ == "comfy.ops" and found_class.__name__ == expected_class.__name__
        if found_class is not expected_class and not is_comfys_layer:
            yield named(found_class, f"the class {found_class.__module__}.{found_class.__qualname__} of {where}")
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            yield named(hook, f"a forward hook on {where}")
        for key, value in vars(module).items():
            if key in settings and _departs(key, value, settings[key]):
                yield f"the setting {key} = {value!r:.40} of {where}"
            elif key in module._modules or key in module._parameters or key in module._buffers:
                yield f"the attribute that hides '{key}' of {where}"
        for table, key in _weight_slots(module, settings):
            if table.get(key) is not None:
                yield f"the added weight '{key}' of {where}"
        for key in _replaced(module, methods_of(found_class)):
            yield named(vars(module)[key], f"the replaced method '{key}' of {where}")


class _Snapshot:
    """Flat lists, so that comparing thousands of modules at each call runs in C."""

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], classes: set[type], blueprint: Blueprint, methods_of: MethodsOf
    ) -> None:
        self._modules = list(modules.values())
        self._types = list(map(type, self._modules))
        self._attributes = [vars(module) for module in modules.values()]
        self._hooks = [each[table] for each in self._attributes for table in ("_forward_hooks", "_forward_pre_hooks")]
        slots: list[tuple[Mapping[str, Any], str]] = []
        for name, module in modules.items():
            own = vars(module)
            watched = [*own.keys() & blueprint[name][1].keys(), *_shadowing(module, methods_of(type(module)))]
            slots += [(own, key) for key in watched]
            slots += [(module._modules, key) for key in module._modules]
            slots += _weight_slots(module, blueprint[name][1])
        slots += [(vars(cls), key) for cls in classes for key, value in vars(cls).items() if inspect.isfunction(value)]
        self._tables, self._keys = [table for table, _ in slots], [key for _, key in slots]
        self._values = list(map(operator.getitem, self._tables, self._keys))
        self._sized = [*self._attributes, *(module._modules for module in modules.values() if module._modules)]
        self._entries = self._count_entries()

    def follow(self, functions: Iterable[Binding]) -> None:
        for namespace, name, value in functions:
            self._tables.append(namespace)
            self._keys.append(name)
            self._values.append(value)

    def still_holds(self) -> bool:
        try:
            same = all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._values))
        except KeyError:
            return False
        same = same and list(map(type, self._modules)) == self._types
        return same and self._count_entries() == self._entries and not any(self._hooks)

    def _count_entries(self) -> int:
        return sum(map(len, self._sized))


class _PlaceholderSnapshot(_Snapshot):
    """Also the weights and their functions, which nothing else follows when the engine has its own."""

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], classes: set[type], blueprint: Blueprint, methods_of: MethodsOf
    ) -> None:
        super().__init__(modules, classes, blueprint, methods_of)
        slots: list[tuple[dict[str, Any], str]] = []
        for own in self._attributes:
            functions = own.keys() & WEIGHT_FUNCTIONS
            tables = [table for table in ("_parameters", "_buffers") if own[table]]  # which loading replaces
            self._hooks += [own[key] for key in functions]
            slots += [(own, key) for key in (*functions, *tables)]
            slots += [(own[table], key) for table in tables for key in own[table]]
        self._holders, self._names = [holder for holder, _ in slots], [name for _, name in slots]
        self._held = list(self._now_held())

    def still_holds(self) -> bool:
        return super().still_holds() and all(map(operator.is_, self._now_held(), self._held))

    def _now_held(self) -> Iterator[Any]:
        return map(dict.get, self._holders, self._names)  # indexing would give the weight that is lent


def _functions_of(classes: Iterable[type]) -> list[Binding]:
    """With PyTorch's attention, which a trace calls in the place of ComfyUI's."""
    methods = [value for cls in classes for key, value in vars(cls).items() if not key.startswith("__")]
    roots = [each for each in methods if isinstance(each, FunctionType | staticmethod)]
    seen: set[Any] = set()
    reached = (each for root in (*roots, comfy.ops.scaled_dot_product_attention) for each in reached_by(root, seen))
    return sorted((each for each in reached if callable(each.value)), key=str)


def _departs(key: str, value: Any, expected: Any) -> bool:
    if is_setting(key, value):
        return bool(value != expected)
    if expected is not None:
        return True
    # Under dynamic VRAM, an absent bias is a plain attribute. Other data in the place of None is a cache.
    return callable(value) or (key in ("weight", "bias") and value is not None)


def _weight_slots(module: torch.nn.Module, settings: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], str]]:
    """Where the blueprint has no weight, but the module could hold one."""
    return [(table, key) for table in (module._parameters, module._buffers) for key in table if key in settings]


def replaced_methods(owner: object) -> list[str]:
    return _replaced(owner, _methods_of(type(owner)))


def _methods_of(cls: type) -> set[str]:
    return {key for base in cls.__mro__ for key in vars(base) if inspect.isfunction(getattr(cls, key, None))}


def _shadowing(owner: object, methods: set[str]) -> list[str]:
    return [key for key, value in vars(owner).items() if key in methods and not isinstance(value, ForwardOverride)]


def _replaced(owner: object, methods: set[str]) -> list[str]:
    # Undoing a patch leaves the object's own method behind as an attribute.
    return [key for key in _shadowing(owner, methods) if vars(owner)[key] != getattr(type(owner), key).__get__(owner)]


def rewritten_methods(cls: type) -> Iterator[str]:
    home = cls.__module__.split(".")[0]
    for key, value in vars(cls).items():
        # A function's globals tell where it was written, whatever name it has been given.
        if inspect.isfunction(value) and not key.startswith("__"):
            if value.__globals__ is vars(contextlib):  # a decorator's wrapper
                value = inspect.unwrap(value)
            origin = value.__globals__.get("__name__", "")
            if origin.split(".")[0] not in (home, "torch", "comfy"):
                yield f"{cls.__name__}.{key} as rewritten by {origin}"
