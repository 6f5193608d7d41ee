"""A network with no declaration, traced whole from one call, for that call's shapes and settings alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from ..runtime.errors import UnsupportedError
from ..runtime.profile import Size
from ..runtime.splitter import Call
from .base import Architecture, Core, Draw, Network, seam_method, standing_in

_PER_STEP_OPTIONS = ("cond_or_uncond", "uuids", "sigmas", "sample_sigmas")


@dataclass(frozen=True)
class Undeclared(Architecture):
    call: Call = field(default_factory=dict, compare=False, repr=False)

    name = "undeclared"
    # The tracing exporter would bake a branch on a tensor's values into the graph. Dynamo stops instead.
    has_second_route = False
    has_ranges = False
    repeats_blocks = False
    takes_fp8 = False

    def accepts(self, argument: str) -> bool:
        return True

    def for_call(self, call: Call) -> Undeclared:
        arguments = _arguments(call)
        leaves, structure = pytree.tree_flatten(arguments)
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor | bool | int | float | str | None):
                raise UnsupportedError(f"The network is called with a {type(leaf).__name__}, which no engine can take.")
        layout = [(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return dataclasses.replace(self, call=arguments, variant=f"{structure} {layout}")

    def size(self, call: Call) -> Size:
        x = call["x"]
        return Size(len(x), x.shape[-1] * self.downscale, x.shape[-2] * self.downscale, tokens=0)

    def example(self, network: Network, size: Size, draw: Draw) -> Call:
        """Masks, ids and timesteps keep their values, as only the model knows which ones are valid."""
        own_dtype = self.call["x"].dtype
        call: Call = pytree.tree_map_only(
            torch.Tensor, lambda t: t.to(draw.device, draw.dtype if t.dtype == own_dtype else t.dtype), self.call
        )
        call["timestep"] = self.call["timestep"].to(draw.device)
        call.update(
            {name: draw.normal(*call[name].shape) for name in ("x", "context") if torch.is_tensor(call.get(name))}
        )
        return call

    def around(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        leaves = pytree.tree_leaves(_arguments(call))
        return core({f"input_{index}": leaf for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)})

    def inside(self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        leaves, structure = pytree.tree_flatten(self.call)
        call = pytree.tree_unflatten(
            [inputs.get(f"input_{index}", leaf) for index, leaf in enumerate(leaves)], structure
        )
        options = {**options, **{name: _Unreadable(name) for name in _PER_STEP_OPTIONS}}
        forward = getattr(standing_in(network), seam_method(type(network)))
        output = forward(call.pop("x"), call.pop("timestep"), **call, transformer_options=options)
        if not isinstance(output, torch.Tensor):
            raise UnsupportedError(f"The network returns a {type(output).__name__}, and an engine returns one tensor.")
        return output


def _arguments(call: Call) -> Call:
    return {name: call[name] for name in sorted(call) if name != "transformer_options"}


class _Unreadable:
    """An option that changes from call to call. A network that reads it cannot be frozen into a graph."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(f"The network reads the transformer option '{self._name}', which no engine contains.")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = _refuse
