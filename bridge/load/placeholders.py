"""The network that nodes see behind an engine: ComfyUI's own layers, with placeholders for their weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import comfy.ops
import torch

from ...arch.base import Network
from ...export.meta_model import PlainOps
from ...runtime.errors import UnsupportedError
from ...runtime.splitter import map_tensors, tensors_in
from ..guards import WEIGHT_FUNCTIONS

# The other augmented assignments arrive as `add_` and the like.
_ASSIGNMENTS = frozenset(
    f"__{name}__" for name in ("setitem", "ifloordiv", "ior", "iand", "ixor", "ilshift", "irshift")
)
_KEEP_THE_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_"})
_READ_ONLY_THE_SHAPE = frozenset({"view_as", "expand_as", "reshape_as", "is_same_size"})


class Placeholder(torch.Tensor):
    """Stands for a bundle's weight. A write to it would never reach the engine, or would be undone by unloading."""

    weight_name: str
    lent_for: "Placeholder"

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Placeholder":
        placeholder = tensor.as_subclass(cls)
        placeholder.weight_name = name
        return placeholder

    def with_values(self, values: torch.Tensor) -> torch.Tensor:
        """What layers read in this one's place. A node that reads it and later puts it back has changed nothing."""
        lent = self.of(self.weight_name, values)
        lent.lent_for = self
        return torch.nn.Parameter(lent, False) if isinstance(self, torch.nn.Parameter) else lent

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:  # which a `to()` that changes nothing assigns
            raise self._refusal("an assignment to .data")

    def detach(self) -> torch.Tensor:
        """Itself, so that a weight that is put back inside a new Parameter is still recognised."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """Without values, a copy is no better than the original."""
        if self.is_meta:
            return self
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._refusal("set_")  # which PyTorch does not send through __torch_function__

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        function = func.__name__.partition(".")[0]  # without an operator's overload
        if targets := _placeholders_in(_written_by(function, args, kwargs)):
            raise targets[0]._refusal(function)
        tensors = [tensor for _, tensor in tensors_in((args, kwargs), "")]
        sources = [tensor for tensor in tensors if isinstance(tensor, Placeholder)]
        with torch._C.DisableTorchFunctionSubclass():
            absent = next((source for source in sources if source.is_meta), None)
            if absent is None or function in _READ_ONLY_THE_SHAPE:
                result = func(*args, **kwargs)
            else:
                result = absent._compute_without_values(functools.partial(func, *args, **kwargs), tensors)
            if type(result) in (torch.Tensor, tuple):
                for source in sources:
                    result = map_tensors(source._guard, result)
        return result

    def _compute_without_values(self, compute: Callable[[], Any], operands: list[torch.Tensor]) -> Any:
        # Some of PyTorch's operators take such a mix, and return whatever was in memory.
        if any(tensor.ndim and not tensor.is_meta for tensor in operands):
            raise _lacking_values(self)
        try:
            return compute()
        except (RuntimeError, TypeError) as error:
            if "meta" in str(error):
                raise _lacking_values(self) from error
            raise

    def _guard(self, result: torch.Tensor) -> torch.Tensor:
        """A view shares this weight's memory, and whatever is computed from no values has none either."""
        if type(result) is not torch.Tensor or result.layout != torch.strided:
            return result
        is_guarded = result.is_meta or result.untyped_storage() is self.untyped_storage()
        return self.of(self.weight_name, result) if is_guarded else result

    def _refusal(self, write: str) -> UnsupportedError:
        return UnsupportedError(
            f"A node writes directly to the weight '{self.weight_name}' ({write}), which cannot reach the engine. "
            "Use a LoRA or merge node instead, or put that node before AnvilExport or AnvilAccelerate."
        )


def _lacking_values(weight: Placeholder) -> UnsupportedError:
    return UnsupportedError(
        f"A node or ControlNet computes with the weight '{weight.weight_name}', whose values only the engine has. "
        "Remove it, or use AnvilAccelerate on the checkpoint in place of the engine's loader."
    )


def _written_by(function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    in_place = function.endswith("_") and not function.endswith("__") and function not in _KEEP_THE_VALUES
    if in_place or function in _ASSIGNMENTS or kwargs.get("inplace"):
        return args[0] if args else kwargs  # torch.nn.init passes its tensor by name
    return kwargs.get("out")


def _placeholders_in(value: Any) -> list[Placeholder]:
    return [tensor for _, tensor in tensors_in(value, "") if isinstance(tensor, Placeholder)]


def stand_in_for_pytorch(network: Network) -> None:
    """For a network made of `PlainOps`. Nodes pick layers by ComfyUI's classes, and would silently find none.

    It cannot be built from those, as under dynamic VRAM they start without weights.
    """
    comfys = {
        plain: getattr(comfy.ops.disable_weight_init, name)
        for name, plain in vars(PlainOps).items()
        if isinstance(plain, type)
    }
    for path, module in network.named_modules():
        if type(module) in comfys:
            module.__class__ = comfys[type(module)]
            module.reset_parameters()  # in ComfyUI's classes, this only marks an absent bias
            vars(module).update({key: [] for key in WEIGHT_FUNCTIONS})  # the class's lists are shared by all models
        prefix = f"{path}." if path else ""
        for key, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, torch.nn.Parameter(Placeholder.of(prefix + key, weight.data), requires_grad=False))
        for key, weight in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, Placeholder.of(prefix + key, weight))
