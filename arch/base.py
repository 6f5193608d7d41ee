"""What an architecture declares: where its network is cut, and what goes through the cut."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ..runtime.engine import Inputs
from ..runtime.errors import UnsupportedError
from ..runtime.profile import Size
from ..runtime.splitter import Call

Network = Any  # a torch.nn.Module of ComfyUI's, used through attributes that only its own class has
Core = Callable[[Inputs], torch.Tensor]


@dataclass(frozen=True)
class Architecture(ABC):
    """A network is `process(core)`, where the core is `traced_forward`, or an engine built from it.

    The engine's inputs are whatever `process` hands to the core. Their dtypes, shapes and dynamic axes are found
    by running `process` on `example` calls, so they are declared once.
    """

    config: Mapping[str, Any]  # ComfyUI's unet_config
    downscale: int  # pixels per latent cell
    control: bool = False  # whether ControlNet residuals are engine inputs

    name: ClassVar[str]  # stored in bundles
    network_class: ClassVar[type]

    arguments: ClassVar[frozenset[str]]  # of the network's, those that are handled
    options: ClassVar[frozenset[str]] = frozenset()  # transformer_options that `process` honours
    takes_control: ClassVar[bool] = False
    takes_fp8: ClassVar[bool] = True  # whether it is a transformer, whose size lies in its blocks' matrices
    repeats_prompts: ClassVar[bool] = False  # whether repeating a prompt's tokens leaves the result as it is
    is_video: ClassVar[bool] = False
    frames_per_latent: ClassVar[int] = 0  # after the first frame; 0 if latents have no time axis

    usual_tokens: ClassVar[int] = 77  # what engines are tuned for
    image_tokens: ClassVar[int] = 0  # that the text encoder may add for images, on top of any prompt limit
    most_tokens: ClassVar[int] = 2**20

    @classmethod
    def describes(cls, network: Network, config: Mapping[str, Any]) -> bool:
        return type(network) is cls.network_class  # a subclass computes something else

    @property
    def reference_tokens(self) -> tuple[int, int, int]:
        """The fewest, usual and most tokens that reference images add."""
        return 0, 0, 0

    def accepts(self, argument: str) -> bool:
        return argument in self.arguments or (argument == "control" and self.takes_control)

    def size(self, call: Call) -> Size:
        x = call["x"]
        if not isinstance(call.get("context"), torch.Tensor):
            raise UnsupportedError("The engine needs the prompt as the tensor 'context', and this call has none.")
        frames = 1 + (x.shape[2] - 1) * self.frames_per_latent
        return Size(
            len(x), x.shape[-1] * self.downscale, x.shape[-2] * self.downscale, call["context"].shape[1], frames
        )

    def rows_per_clip(self, size: Size) -> int:
        return 1

    def latent_size(self, size: Size) -> tuple[int, ...]:
        time = (1 + (size.frames - 1) // self.frames_per_latent,) if self.frames_per_latent else ()
        return *time, size.height // self.downscale, size.width // self.downscale

    def basic_example(
        self, size: Size, draw: Draw, channels: int, context_width: int, last_timestep: float = 1
    ) -> Call:
        return {
            "x": draw.normal(size.rows, channels, *self.latent_size(size)),
            "timestep": draw.timesteps(size.rows, last_timestep),
            "context": draw.normal(size.rows, size.tokens, context_width),
        }

    @abstractmethod
    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        """A call as ComfyUI makes it, using every input of the engine."""

    @abstractmethod
    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        """Everything that stays outside the engine."""

    @abstractmethod
    def traced_forward(
        self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]
    ) -> torch.Tensor:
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


def row_inputs(call: Call, *names: str) -> dict[str, torch.Tensor]:
    """Those of the named arguments that the call has, with one entry for each row."""
    return {name: for_rows(call[name], len(call["x"])) for name in names if name in call}


def forward_method(network_class: type) -> str:
    """The method that an engine replaces. Where there is a `_forward`, `forward` only runs wrappers around it."""
    return "_forward" if hasattr(network_class, "_forward") else "forward"


def unchanged(tensor: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
    """Stands in for a layer that runs on the other side of the cut."""
    return tensor


def standing_in(network: Network, **replacements: Any) -> Network:
    """A view of `network` with some methods or submodules replaced. The network itself stays as it is."""
    view = copy.copy(network)
    vars(view).update(replacements)
    return view
