"""The plain functions that a method can reach, so that another pack's replacement of one is noticed."""

import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from comfy.ldm.modules.attention import wrap_attn

from ...arch import units

_NATIVE = sys.stdlib_module_names | {"comfy", "comfy_kitchen", "comfy_aimdo", "torch", "einops", "numpy"}
# Networks from elsewhere than comfy.ldm, and this pack's adapters for some blocks.
_NETWORKS = ("spandrel.", "spandrel_extra_arches.", "comfy_extras.frame_interpolation_models.", f"{units.__package__}.")
# These move tensors and report on them, whoever wrote them.
_PLUMBING = ("comfy.model_management", "comfy.memory_management", "comfy.model_prefetch", "comfy.patcher_extension")
_CASTS = ("cast_bias_weight", "uncast_bias_weight")
_ATTENTION_WRAPPER = wrap_attn(print).__code__


class Binding(NamedTuple):
    """A global name, and what it stands for now: something to call, or a switch."""

    namespace: dict[str, Any]
    name: str
    value: Any

    @property
    def is_attention(self) -> bool:
        return self.name in ("optimized_attention", "optimized_attention_masked") or is_attention(self.value)

    @property
    def is_cast(self) -> bool:
        return self.name in _CASTS

    @property
    def is_replaced(self) -> bool:
        home = self.namespace["__name__"]
        is_own = origin(self.value).split(".")[0] == home.split(".")[0]  # of a library such as torchvision
        return not (self.is_cast or home in _PLUMBING or is_own or is_native(self.value))

    def __str__(self) -> str:
        return f"{self.namespace['__name__']}.{self.name}"


def is_attention(value: Any) -> bool:
    return getattr(value, "__code__", None) is _ATTENTION_WRAPPER


def origin(value: Any) -> str:
    """The module that it was written in. A function's globals tell that, whatever name it has been given."""
    if isinstance(value, functools.partial | types.MethodType):
        return origin(value.func if isinstance(value, functools.partial) else value.__func__)
    if isinstance(value, types.FunctionType):
        home = str(value.__globals__.get("__name__"))
        is_decorator = home.split(".")[0] in _NATIVE and hasattr(value, "__wrapped__")
        return origin(vars(value)["__wrapped__"]) if is_decorator else home
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_native(value: Any) -> bool:
    """Whether it is part of ComfyUI's networks or of their libraries, and not a node's."""
    return (home := origin(value)).split(".")[0] in _NATIVE or home.startswith(_NETWORKS)


def reached_by(function: Any, seen: set[Any]) -> Iterator[Binding]:
    """On any branch, and through ComfyUI's functions that it calls. It skips what is in `seen`, and adds to that."""
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or function.__code__ in seen:
        return
    seen.add(function.__code__)
    if not origin(function).startswith("comfy.") or origin(function) in _PLUMBING:
        return
    names, namespaces = sorted(_names_in(function.__code__)), [function.__globals__]
    for namespace in namespaces:  # which grows by the modules that it names
        for name in filter(namespace.__contains__, names):
            binding = Binding(namespace, name, namespace[name])
            if isinstance(binding.value, types.ModuleType):
                if not any(vars(binding.value) is each for each in namespaces):
                    namespaces.append(vars(binding.value))
            elif (callable(binding.value) or isinstance(binding.value, bool)) and str(binding) not in seen:
                seen.add(str(binding))
                yield binding
                if isinstance(binding.value, types.FunctionType) and not (binding.is_attention or binding.is_cast):
                    yield from reached_by(binding.value, seen)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
