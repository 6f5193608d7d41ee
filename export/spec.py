"""The description of an ONNX graph: enough to name it in a cache, and to trace it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from ..arch.base import Architecture, Draw, Network
from ..runtime.cache import key_of
from ..runtime.engine import Inputs
from ..runtime.profile import Profile, Size
from .code_digest import code_digest
from .meta_model import META
from .trace.holes import Form

# Sizes to trace ranged axes at. They are odd at every level and unlike each other, so no shortcut gets baked in.
_GENERIC = Size(rows=3, width=1160, height=1032, tokens=83, frames=21, reference_tokens=37)
_OTHER_GENERIC = Size(rows=5, width=1544, height=1288, tokens=149, frames=29, reference_tokens=41)


@dataclass(frozen=True)
class GraphSpec:
    architecture: Architecture
    meta_model: Network
    dtype: torch.dtype
    profile: Profile
    weights: Mapping[str, torch.Tensor]  # on `meta`, in the dtypes in which the graph receives them
    packed: Mapping[str, Form] = field(default_factory=dict)  # the matrices that are kept in one byte a weight

    def stored_bytes(self, name: str) -> int:
        return self.weights[name].numel() if name in self.packed else self.weights[name].nbytes

    @property
    def total_bytes(self) -> int:
        return sum(map(self.stored_bytes, self.weights))

    def inputs_at(self, size: Size) -> dict[str, torch.Tensor]:
        def stop(inputs: Inputs) -> NoReturn:
            raise _ReachedCore(inputs)

        try:
            self.architecture.process(
                self.meta_model, self.architecture.example(self.meta_model, size, Draw(META, self.dtype)), stop
            )
        except _ReachedCore as reached:
            return {
                name: torch.empty(value.shape, dtype=value.dtype, device=META)
                for name, value in reached.args[0].items()
            }
        raise AssertionError(f"{self.architecture.name} never called its core")

    @functools.cached_property
    def trace_inputs(self) -> dict[str, torch.Tensor]:
        return self.inputs_at(self._ranged_axes_from(_GENERIC))

    @functools.cached_property
    def dynamic_axes(self) -> dict[str, list[int]]:
        other = self.inputs_at(self._ranged_axes_from(_OTHER_GENERIC))
        return {
            name: [axis for axis, length in enumerate(value.shape) if length != other[name].shape[axis]]
            for name, value in self.trace_inputs.items()
        }

    @functools.cached_property
    def key(self) -> str:
        inputs = {name: (value.shape, value.dtype) for name, value in self.trace_inputs.items()}
        return key_of(
            _network_key(self.architecture, self.meta_model, self.dtype, self.weights),
            inputs,
            self.dynamic_axes,
            self.packed,
        )

    def _ranged_axes_from(self, generic: Size) -> Size:
        return self.profile.opt._replace(**{axis: getattr(generic, axis) for axis in self.profile.ranged_axes})


class _ReachedCore(Exception):
    pass


def _network_key(
    architecture: Architecture, meta_model: Network, dtype: torch.dtype, weights: Mapping[str, torch.Tensor]
) -> str:
    """Changes with anything that changes what a network computes, except for its weights' values."""
    config = {**architecture.config, "dtype": dtype}
    layout = {name: (weight.shape, weight.dtype) for name, weight in weights.items()}
    classes = {base for module in meta_model.modules() for base in type(module).__mro__[:-1]} | {type(architecture)}
    code = code_digest([f"{__package__}.passes.planning", *(each.__module__ for each in classes)])
    return key_of(architecture.name, config, layout, code)
