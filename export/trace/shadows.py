"""Stand-ins for a module and its arguments during a trace. They turn whatever is read into a guard."""

import dis
import functools
import inspect
import operator
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping
from enum import Enum
from typing import Any, NoReturn

import torch

from ...runtime.errors import PatchedError, UnsupportedError
from ...runtime.program.graph import Node, Source, leaves, mapped
from ..authors import author_of, outermost_name
from .functions import is_attention, is_native, origin
from .guards import EVERYTHING, Guards

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, Enum)
# Options that tell a block where it is. It looks them up in tables of patches, which must not cost a trace for each.
_PLACES = ("block", "block_index")
# With these, every layer fetches its weights the way that suits an offloaded or patched one.
_CASTING = {"comfy_cast_weights": True, "weight_function": (), "bias_function": ()}

_GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks)
_USES = "call bool index float str len iter getitem contains eq ne lt le gt ge add radd sub mul rmul mod"


class Watcher(ABC):
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._watched: dict[str, Any] = {}
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._assigned: dict[tuple[Source, str], tuple[Any, Any]] = {}  # an attribute's first value and its latest

    @abstractmethod
    def tensor(self, source: Source) -> torch.Tensor: ...

    @abstractmethod
    def number(self, source: Source) -> Any: ...

    @abstractmethod
    def attention(self, source: Source) -> Callable[..., Any]: ...

    @abstractmethod
    def reach(self, function: Any) -> None:
        """The trace is about to run this function."""

    @abstractmethod
    def layer(self, source: Source) -> Callable[..., Any] | None:
        """What stands for the module's forward, if that is a hole."""

    def watch(self, source: Source) -> Any:
        if source.path not in self._watched:
            self._watched[source.path] = self._stand_in(source)
        return self._watched[source.path]

    def refuse_changes(self) -> None:
        for (_, name), (first, latest) in self._assigned.items():
            if latest is not first:
                raise _keeping(name)
        if any(list(map(id, now)) != list(map(id, before)) for now, before in self._lists):
            raise UnsupportedError("It changes a list that outlives the call.")

    def refusal(self, source: Source, label: str, find: Callable[[Any], Any]) -> PatchedError:
        """Guarded by the patch's name, or another node's patch in the same place would be blamed on this one."""
        self.guards.expect(source, f"author of {label}", lambda owner: _author(find(owner)))
        return patched(find(self.guards.values if source is EVERYTHING else self.guards.values[source.index]))

    def _stand_in(self, source: Source) -> Any:
        guards, value = self.guards, self.guards.values[source.index]
        kind = guards.expect(source, "kind", _kind_of)
        if kind is torch.Tensor:
            return self.tensor(source)
        if kind in (int, float):
            return self.number(source)
        if isinstance(value, _PLAIN) or origin(kind).startswith("einops."):  # a recipe, which equal layers share
            return guards.expect(source, "value", _itself)
        if isinstance(value, list | tuple):
            items = [self.watch(self._item(source, index)) for index in range(guards.expect(source, "length", len))]
            if isinstance(value, list):
                self._lists.append((items, list(items)))
                return items
            return kind(*items) if hasattr(kind, "_fields") else tuple(items)
        if isinstance(value, dict):
            return ShadowDict(self, source)
        if kind is types.FunctionType and guards.expect(source, "is attention", is_attention):
            return self.attention(source)
        if kind in (types.FunctionType, types.BuiltinFunctionType) and guards.expect(source, "code", _code_of):
            self.reach(value)
            return self._with_watched_cells(source, value) if origin(value).startswith("comfy.ldm.") else value
        if kind is torch.nn.Module or origin(kind).startswith("comfy.ldm."):
            cls: type = type(value)
            shadow: Any = object.__new__(_shadow_class(cls))
            object.__setattr__(shadow, "_shadowing", (self, source))
            return shadow
        return Unread(self, source)

    def _with_watched_cells(self, source: Source, function: Any) -> Any:
        """A network may hand its blocks a new closure at each call."""
        if any(
            each.opname == "STORE_DEREF" and each.argval in function.__code__.co_freevars
            for each in dis.get_instructions(function)
        ):
            raise UnsupportedError(f"{function.__qualname__} keeps a value from one call to the next.")
        cells = (
            self.guards.read(source, f".{name}", lambda each, index=index: each.__closure__[index].cell_contents)  # type: ignore[misc]
            for index, name in enumerate(function.__code__.co_freevars)
        )
        defaults = self.watch(self.guards.read(source, ".defaults", operator.attrgetter("__defaults__")))
        closure = tuple(types.CellType(self.watch(cell)) for cell in cells)
        watched = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
        watched.__kwdefaults__ = function.__kwdefaults__
        return watched

    def _item(self, source: Source, key: Any) -> Source:
        return self.guards.read(source, f"[{key!r}]", operator.itemgetter(key))

    def attribute(self, shadow: Any, source: Source, name: str) -> Any:
        guards, real = self.guards, self.guards.values[source.index]
        if (source, name) in self._assigned:
            return self._assigned[source, name][1]
        if name in _CASTING and hasattr(real, name):
            return _CASTING[name]
        if name == "forward" and (hole := self.layer(source)):
            return hole
        in_class = inspect.getattr_static(type(real), name, None)
        is_hidden = isinstance(getattr(real, "__dict__", {}).get(name), str)  # SCUNet's blocks have a `type`
        if isinstance(in_class, types.FunctionType | property) and not is_hidden:
            function = guards.expect(source, f"method {name}", functools.partial(_native_method, name))
            if function is None:
                raise self.refusal(source, f"method {name}", functools.partial(_own_method, name))
            for base in type(real).__mro__:  # for super()
                if isinstance(inherited := vars(base).get(name), types.FunctionType):
                    guards.expect(source, f"{base.__name__}.{name}", lambda _, base=base: vars(base).get(name))  # type: ignore[misc]
                    self.reach(inherited)
            return function(shadow) if isinstance(in_class, property) else types.MethodType(function, shadow)
        if not hasattr(real, name):
            guards.expect(source, f"has {name}", lambda owner: hasattr(owner, name))
            raise AttributeError(name)
        return self.watch(guards.read(source, f".{name}", operator.attrgetter(name)))

    def assign(self, shadow: Any, source: Source, name: str, value: Any) -> None:
        """Harmless if the attribute ends as it began."""
        if not hasattr(shadow, name):
            raise _keeping(name)
        first, _ = self._assigned.get((source, name)) or (getattr(shadow, name), None)
        self._assigned[source, name] = first, value

    def call(self, shadow: Any, source: Source, args: Any, kwargs: Any) -> Any:
        if not isinstance(self.guards.values[source.index], torch.nn.Module):
            return self.attribute(shadow, source, "__call__")(*args, **kwargs)
        if self.guards.expect(source, "is hooked", is_hooked):
            raise self.refusal(source, "hook", _first_hook)
        return shadow.forward(*args, **kwargs)


class Shadow:
    """Of a module, or of one of ComfyUI's other objects. Its methods run, on the shadow."""

    def __getattribute__(self, name: str) -> Any:
        watcher, source = object.__getattribute__(self, "_shadowing")
        if name == "__class__":
            return type(watcher.guards.values[source.index])
        return watcher.attribute(self, source, name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        watcher, source = object.__getattribute__(self, "_shadowing")
        watcher.assign(self, source, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watcher, source = object.__getattribute__(self, "_shadowing")
        return watcher.call(self, source, args, kwargs)


class ShadowDict(MutableMapping[Any, Any]):
    """Only the keys that are asked for count."""

    def __init__(self, watcher: Watcher, source: Source, added: dict[Any, Any] | None = None) -> None:
        self._watcher, self.source, self.added = watcher, source, added  # only a copy may be added to
        self._in_passing: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return dict

    def copy(self) -> "ShadowDict":
        return ShadowDict(self._watcher, self.source, dict(self.added or {}))

    def __contains__(self, key: object) -> bool:
        guards, index = self._watcher.guards, self.source.index
        if self.added and key in self.added:
            return True
        if not any(isinstance(leaf, Unread) for leaf in leaves(key)):
            return bool(guards.expect(self.source, f"has {key!r}", lambda table: key in table))
        places = mapped(source_of, key)
        label = f"{self.source.path} has {places!r}"
        return bool(guards.expect(EVERYTHING, label, lambda values: _looked_up(places, values) in values[index]))

    def __getitem__(self, key: Any) -> Any:
        watcher, guards = self._watcher, self._watcher.guards
        if key not in self:
            raise KeyError(key)
        if self.added and key in self.added:
            return self.added[key]
        if any(isinstance(leaf, Unread) for leaf in leaves(key)):
            index, places = self.source.index, mapped(source_of, key)
            label = f"{self.source.path}[{places!r}]"
            raise watcher.refusal(EVERYTHING, label, lambda values: values[index][_looked_up(places, values)])
        source = watcher._item(self.source, key)
        value = guards.values[source.index]
        if key in _PLACES and guards.expect(source, "kind", _kind_of) in (int, tuple):
            if isinstance(value, int):
                return Unread(watcher, source, is_place=True)
            parts = range(guards.expect(source, "length", len))
            return tuple(Unread(watcher, watcher._item(source, index), is_place=True) for index in parts)
        # A loop that copies all of the options has not read them.
        if key is self._in_passing and not guards.expect(source, "is looked into", _is_looked_into):
            return Unread(watcher, source)
        return watcher.watch(source)

    def __iter__(self) -> Iterator[Any]:
        is_options = "sigmas" in self._watcher.guards.values[self.source.index]
        for key in {**dict.fromkeys(self._watcher.guards.expect(self.source, "keys", list)), **(self.added or {})}:
            self._in_passing = key if is_options else None
            yield key
        self._in_passing = None

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self.added or self._watcher.guards.expect(self.source, "is filled", bool))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.added is None:
            raise UnsupportedError("It stores something in a cache or in its options.")
        self.added[key] = value

    def __delitem__(self, key: Any) -> NoReturn:
        raise UnsupportedError(f"It removes {key!r} from its arguments.")


class Unread:
    """It may be passed on, to a hole too. Any other use reads it, and only plain values can be read."""

    def __init__(self, watcher: Watcher, source: Source, is_place: bool = False) -> None:
        self._shadowing, self._is_place = (watcher, source), is_place

    def _read(self) -> Any:
        watcher, source = self._shadowing
        value = watcher.guards.values[source.index]
        watcher.guards.expect(source, "kind", _kind_of)
        if not isinstance(value, _PLAIN):
            raise watcher.refusal(source, "value", _itself)
        return watcher.guards.expect(source, "value", _itself)

    def __hash__(self) -> int:
        watcher, source = self._shadowing
        return hash(watcher.guards.values[source.index] if self._is_place else self._read())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._read(), name)


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._read(), name)(*args, **kwargs)


for _name in _USES.split():
    setattr(Unread, f"__{_name}__", _reading(f"__{_name}__"))


def source_of(stand_in: Any) -> Any:
    """How a program gets the real thing. Anything else is returned as it is."""
    if type(stand_in) is ShadowDict:
        added = stand_in.added
        return stand_in.source if added is None else Node(operator.or_, (stand_in.source, mapped(source_of, added)))
    is_shadow = issubclass(type(stand_in), Shadow | Unread)
    return object.__getattribute__(stand_in, "_shadowing")[1] if is_shadow else stand_in


def patched(patch: Any, replaced: str = "") -> PatchedError:
    """`replaced` is the global name that it has taken, if any."""
    if replaced:
        return PatchedError(f"{_author(patch)} has replaced {replaced}. Restart without that pack to use engines here.")
    return PatchedError(f"{_author(patch)} patches it. The rest can use engines; remove that node and this can too.")


def _keeping(name: str) -> UnsupportedError:
    return UnsupportedError(f"It keeps '{name}' from one call to the next.")


def _author(patch: Any) -> str:
    return author_of(patch) or f"{outermost_name(patch)} (from {origin(patch).replace(chr(92), '/').split('/')[-1]})"


@functools.lru_cache(maxsize=512)
def _shadow_class(cls: type) -> type:
    return type(cls.__name__, (Shadow, cls), {})


def _kind_of(value: Any) -> type:
    """Each quantized checkpoint has classes of its own for its layers. A module's methods are what counts."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor
    return torch.nn.Module if isinstance(value, torch.nn.Module) else type(value)


def _native_method(name: str, owner: Any) -> Any:
    """None if a node has replaced it."""
    method = _own_method(name, owner)
    return method.__func__ if getattr(method, "__self__", None) is owner and _is_native(method.__func__) else None


def _own_method(name: str, owner: Any) -> Any:
    """Or a property's getter. A unit may stand in the place of a module's forward."""
    if isinstance(found := getattr(type(owner), name), property) and found.fget:
        return types.MethodType(found.fget, owner)
    method = getattr(owner, name)
    return getattr(method, "own_forward", method)


_natives: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # a node's function may hold its model


def _is_native(function: Any) -> bool:
    if not isinstance(function, types.FunctionType):
        return is_native(function)
    return _natives.get(function) or _natives.setdefault(function, is_native(function))


def _code_of(function: Any) -> Any:
    """Each block may have its own copy of a network's lambda. None for a node's function."""
    if not is_native(function):
        return None
    return function.__code__ if origin(function).startswith("comfy.ldm.") else function


def _is_looked_into(option: Any) -> bool:
    return option is None or isinstance(option, dict)


def is_hooked(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or any(_GLOBAL_HOOKS))


def _first_hook(module: torch.nn.Module) -> Any:
    tables = module._forward_pre_hooks, module._forward_hooks, *_GLOBAL_HOOKS
    return next(hook for table in tables for hook in table.values())


def _looked_up(key: Any, values: list[Any]) -> Any:
    return mapped(lambda leaf: values[leaf.index] if isinstance(leaf, Source) else leaf, key)


def _itself(value: Any) -> Any:
    return value
