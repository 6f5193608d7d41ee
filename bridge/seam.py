"""The point inside a ComfyUI network at which an engine takes over."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..arch.base import Network
from ..runtime.splitter import Call

Handler = Callable[[Network, Call], torch.Tensor | None]


class Seam:
    """Replaces `_forward`, so that the network's own `forward` still runs step caches around the engine.

    A handler that returns None hands the call back to PyTorch.
    """

    def __init__(self, network: Network, handler: Handler) -> None:
        self._network = weakref.ref(network)  # a cycle would keep VRAM until the next garbage collection
        self._handler = handler
        self.method, self._names = _signature(network.__class__)

    def install(self) -> None:
        vars(self._network())[self.method] = self

    def remove(self) -> None:
        vars(self._network()).pop(self.method, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        network = self._network()
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        output = self._handler(network, {name: value for name, value in given.items() if value is not None})
        return getattr(type(network), self.method)(network, *args, **kwargs) if output is None else output


@functools.cache
def _signature(network_class: type) -> tuple[str, tuple[str, ...]]:
    method = "_forward" if hasattr(network_class, "_forward") else "forward"
    _self, _latent, _timestep, *others = inspect.signature(getattr(network_class, method)).parameters
    return method, ("x", "timestep", *others)
