"""The point inside a ComfyUI network at which an engine takes over."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..arch.base import Network, seam_method
from ..runtime.errors import UnsupportedError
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
    method = seam_method(network_class)
    parameters = inspect.signature(getattr(network_class, method)).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(names) < len(("self", "x", "timestep")) or any(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise UnsupportedError(
            f"{network_class.__name__}.{method} does not name its arguments, so no engine can take them."
        )
    return method, ("x", "timestep", *names[3:])
