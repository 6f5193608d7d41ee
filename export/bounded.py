"""Limits on what a configuration from a file may make ComfyUI's constructors do."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..runtime.splitter import map_tensors, tensors_in
from .meta_model import META

_LARGEST_INTEGER = 2**20  # SD3.5 has 147,456 positions
_LONGEST = 256  # of a list or a text
_MOST_BYTES = 2**28
_MOST_WEIGHTS = 10_000
_SPARE_OPS, _OPS_PER_WEIGHT = 2000, 8


class _Unrepeatable:
    """In the place of a width, a list or a text would be repeated until RAM ran out."""

    def __mul__(self, count: Any) -> NoReturn:
        raise ValueError(f"{self!r:.40} stands where a number belongs")

    __rmul__ = __mul__


_UNREPEATABLE = {kind: type(kind.__name__, (_Unrepeatable, kind), {}) for kind in (list, tuple, str)}


def modest(value: Any) -> Any:
    """A setting, once it is known to be too small to keep Python itself busy."""
    if isinstance(value, dict):
        return {key: modest(item) for key, item in value.items()}
    if isinstance(value, list | tuple | str):
        if len(value) > _LONGEST:
            raise ValueError(f"a setting has a length of {len(value)}")
        return _UNREPEATABLE[type(value)](value if isinstance(value, str) else map(modest, value))
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        raise ValueError(f"a setting is {value!r:.40}")
    return value


class Bounded(TorchDispatchMode):
    """Stops a network that outgrows its list of weights, and refuses a large tensor before it is allocated."""

    def __init__(self, weights: int) -> None:
        super().__init__()
        self._weights = weights
        self._ops_left, self._bytes_left = _SPARE_OPS + _OPS_PER_WEIGHT * min(weights, _MOST_WEIGHTS), _MOST_BYTES

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._ops_left -= 1
        if self._ops_left < 0:
            raise ValueError(f"its network has far more than the {self._weights} weights that it lists")
        devices = [kwargs.get("device"), *(tensor.device for _, tensor in tensors_in(args, ""))]
        in_place = func._schema.name.endswith("_")
        if in_place and args[0].is_meta and torch.Tag.inplace_view not in func.tags:
            return args[0]  # initialising nothing takes most of a constructor's time
        if not (in_place or func.is_view or next(filter(None, devices), None) == META):
            self._bytes_left -= _result_bytes(func, args, kwargs)
            if self._bytes_left < 0:
                raise ValueError(f"its model needs over {_MOST_BYTES >> 20} MB beside the weights")
        return func(*args, **kwargs)


def _result_bytes(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
        return sum(tensor.nbytes for _, tensor in tensors_in(args, ""))  # `meta` cannot tell
    args, kwargs = map_tensors(lambda tensor: torch.empty_like(tensor, device=META), (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = {**kwargs, "device": META}
    return sum(tensor.nbytes for _, tensor in tensors_in(func(*args, **kwargs), ""))
