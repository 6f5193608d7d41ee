"""The point inside a ComfyUI network at which an engine takes over."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...arch.base import Network, forward_method
from ...runtime.splitter import Call

Handler = Callable[[Network, Call], torch.Tensor]


class ForwardOverride:
    """Replaces `_forward`, so that the network's own `forward` still runs step caches around the engine."""

    def __init__(self, network: Network, handler: Handler) -> None:
        self._network = weakref.ref(network)  # a cycle would keep VRAM until the next garbage collection
        self._handler = handler
        self._method, self._names = _signature(network.__class__)

    def install(self) -> None:
        vars(self._network())[self._method] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        return self._handler(self._network(), {name: value for name, value in given.items() if value is not None})


@functools.cache
def _signature(network_class: type) -> tuple[str, tuple[str, ...]]:
    method = forward_method(network_class)
    parameters = inspect.signature(getattr(network_class, method)).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    return method, ("x", "timestep", *names[3:])
