"""A piece of a cut graph that runs in PyTorch, operator by operator. Bundles from TensorRT-RTX 1.4 hold such pieces."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .arena import Arena
from .cut_program import CONSTANT, LISTING, part_of_plan
from .dtypes import named_dtype
from .engine import Plan, ShapeRange
from .errors import REEXPORT, BackendError
from .torch_operators import OPERATORS

_OF_A_WRONG_PIECE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_OF_THE_DEVICE = (torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError))


class Node(NamedTuple):
    operator: str
    inputs: list[str]  # an empty name is an absent input
    outputs: list[str]
    settings: dict[str, Any]


class TorchPiece:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._device = device
        try:
            listing = json.loads(plan[LISTING].numpy().tobytes())
            inputs = listing["inputs"].items()
            self._dtypes = {name: named_dtype(each["dtype"]) for name, each in inputs}
            self._shapes = {name: ShapeRange(*map(tuple, each["shapes"])) for name, each in inputs}
            self._nodes, self._outputs = [Node(**node) for node in listing["nodes"]], list(listing["outputs"])
            self._last_read = {name: index for index, node in enumerate(self._nodes) for name in node.inputs}
            self._last_read |= dict.fromkeys(self._outputs, len(self._nodes))
        except _OF_A_WRONG_PIECE as error:
            raise BackendError(f"A piece of the engine cannot be read ({error!r:.200}). {REEXPORT}") from error
        with torch.inference_mode(False):
            # Integers are lengths and axes. They stay on the host, so that reading them never waits for the GPU.
            self._constants = {
                name: each.to(device if each.is_floating_point() else "cpu", copy=True)
                for name, each in part_of_plan(plan, CONSTANT).items()
            }

    def input_shapes(self) -> dict[str, ShapeRange]:
        return self._shapes

    def input_dtypes(self) -> dict[str, torch.dtype]:
        return self._dtypes

    def run_within(self, inputs: Mapping[str, torch.Tensor], arena: Arena) -> dict[str, torch.Tensor]:
        """Results are copied to the arena, as they may be views of memory that it gives to the next step."""
        try:
            results = self._computed(inputs)
        except _OF_THE_DEVICE:
            raise
        except _OF_A_WRONG_PIECE as error:
            raise BackendError(f"A piece of the engine failed in PyTorch ({error!r:.200}). {REEXPORT}") from error
        return {name: arena.take(each.shape, each.dtype).copy_(each) for name, each in results.items()}

    def _computed(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if wrong := [name for name, shapes in self._shapes.items() if not shapes.covers(inputs[name].shape)]:
            raise ValueError(f"it does not take '{wrong[0]}' with shape {list(inputs[wrong[0]].shape)}")
        values = {**self._constants, **inputs}
        for index, node in enumerate(self._nodes):
            made = OPERATORS[node.operator](*(values[name] if name else None for name in node.inputs), **node.settings)
            values.update(zip(node.outputs, [made] if isinstance(made, torch.Tensor) else made, strict=True))
            for name in (*node.inputs, *node.outputs):
                if self._last_read.get(name, index) == index:
                    values.pop(name, None)
        if any(values[name].device != self._device for name in self._outputs):
            raise ValueError("a result lies on the host, from where a CUDA graph cannot copy it")
        return {name: values[name] for name in self._outputs}
