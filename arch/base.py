"""What an architecture declares: where its network is cut, and what goes through the cut."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ..runtime.engine import Inputs
from ..runtime.profile import Size
from ..runtime.splitter import Call

Network = Any  # a torch.nn.Module of ComfyUI's, used through attributes that only its own class has
Core = Callable[[Inputs], torch.Tensor]

DYNAMO, TRACING = "dynamo", "tracing"


@dataclass(frozen=True)
class Architecture(ABC):
    """A network is `around(core)`, where the core is `inside`, or an engine built from it.

    The engine's inputs are whatever `around` hands to the core. Their dtypes, shapes and dynamic axes are found
    by running `around` on `example` calls, so they are declared once.
    """

    config: Mapping[str, Any]  # ComfyUI's unet_config
    control: bool = False  # whether ControlNet residuals are engine inputs

    name: ClassVar[str]  # stored in bundles
    network_class: ClassVar[type]
    exporter: ClassVar[str] = DYNAMO
    opset: ClassVar[int] = 23
    arguments: ClassVar[frozenset[str]]  # of the network's, those that are handled
    options: ClassVar[frozenset[str]] = frozenset()  # transformer_options that `around` honours
    takes_control: ClassVar[bool] = False
    repeats_prompts: ClassVar[bool] = False  # whether repeating a prompt's tokens leaves the result as it is
    usual_rows: ClassVar[int] = 2  # the most that AnvilAccelerate runs at once
    usual_tokens: ClassVar[int] = 77
    max_reference_tokens: ClassVar[int] = 0
    downscale: ClassVar[int] = 8  # pixels per latent cell

    @classmethod
    def describes(cls, network: Network, config: Mapping[str, Any]) -> bool:
        return type(network) is cls.network_class  # a subclass computes something else

    def size(self, call: Call) -> Size:
        x = call["x"]
        return Size(x.shape[0], x.shape[-1] * self.downscale, x.shape[-2] * self.downscale, call["context"].shape[1])

    def latent_size(self, size: Size) -> tuple[int, int]:
        return size.height // self.downscale, size.width // self.downscale

    @abstractmethod
    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        """A call as ComfyUI makes it, using every input of the engine."""

    @abstractmethod
    def around(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        """Everything that stays outside the engine."""

    @abstractmethod
    def inside(self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        """What is traced into the engine. `options` are the transformer_options to trace with."""


class Draw:
    """Seeded random inputs that are the same on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, device=self.device, dtype=self.dtype)
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)

    def timesteps(self, rows: int, scale: float) -> torch.Tensor:
        return ((0.1 + 0.8 * torch.rand(rows, generator=self._generator)) * scale).to(self.device)


def for_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """A tensor that all rows share, as one that each row has."""
    return tensor if tensor.shape[0] == rows else tensor.expand(rows, *tensor.shape[1:])


def standing_in(network: Network, **replacements: Any) -> Network:
    """A view of `network` with some methods or submodules replaced. The network itself stays as it is."""
    view = copy.copy(network)
    vars(view).update(replacements)
    return view
