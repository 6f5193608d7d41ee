"""The steps of a cut graph, as a plan stores them."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from .dtypes import ONNX_TYPES, dtype_name
from .engine import Plan

PROGRAM = "program"
WEIGHT = "weight/"  # before a constant's name, if several steps share the piece that reads it
CONSTANT = "constant/"  # before a constant's name, in a plan for ONNX Runtime or PyTorch
LISTING = "listing"  # in the plan of a piece that PyTorch runs


def json_tensor(data: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)


def piece_prefix(index: int) -> str:
    return f"piece{index}/"


def input_name(index: int) -> str:
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"


def part_of_plan(plan: Plan, prefix: str) -> Plan:
    return {name.removeprefix(prefix): tensor for name, tensor in plan.items() if name.startswith(prefix)}


class RunPiece(NamedTuple):
    piece: int
    inputs: list[str]  # the values that its numbered inputs get
    outputs: list[str]


class Attend(NamedTuple):
    """On values of rows x tokens x heads x width."""

    inputs: list[str]  # query, key and value
    outputs: list[str]
    scale: float | None


class Multiply(NamedTuple):
    """Some of a linear layer's channels."""

    inputs: list[str]  # the factors, which it takes side by side, its matrix, and its bias if it has one
    outputs: list[str]
    factors: int
    axes: int  # of its result. A factor with one more has heads.
    shape: list[int]  # the matrix's
    dtype: str
    channels: list[int]  # start and stop
    gelu: str | None  # the `approximate` of a GELU that follows

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(zip(self.inputs[self.factors :], (tuple(self.shape), tuple(self.shape[:1])), strict=False))

    def takes(self, shapes: list[tuple[int, ...] | None]) -> bool:
        factors = [shape for shape in shapes[: self.factors] if shape and len(shape) >= self.axes]
        rows = {shape[: self.axes - 1] for shape in factors}
        width = sum(math.prod(shape[self.axes - 1 :]) for shape in factors)
        weights_fit = shapes[self.factors :] == list(self.weight_shapes.values())
        return weights_fit and (len(factors), len(rows), width) == (self.factors, 1, self.shape[1])


Step = RunPiece | Attend | Multiply


class Program(NamedTuple):
    """Its result is the last step's one output."""

    inputs: list[str]  # weights too
    steps: list[Step]
    own_kernels: bool = False  # whether each piece keeps its kernels apart, as it may compile them in its own process

    @property
    def pieces(self) -> list[int]:
        return sorted(self.uses)

    @property
    def uses(self) -> Counter[int]:
        return Counter(step.piece for step in self.steps if isinstance(step, RunPiece))

    @property
    def is_even(self) -> bool:
        """Whether it is a few long pieces with nothing between them."""
        return all(isinstance(step, RunPiece) for step in self.steps)

    def graph_key_of(self, piece: int, graph_key: str) -> str:
        return f"{graph_key}/{piece}" if self.own_kernels else graph_key

    def to_tensor(self) -> torch.Tensor:
        return json_tensor({**self._asdict(), "steps": [step._asdict() for step in self.steps]})

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Program:
        """Raises ValueError for anything but a program that can run."""
        try:
            data = json.loads(tensor.numpy().tobytes())
            steps = list(map(_step, data["steps"]))
            known = set(_names(data["inputs"]))
            for step in steps:
                if not known.issuperset(_names(step.inputs)) or not _is_whole(step):
                    raise ValueError(f"its step {step!r:.200} cannot run")
                known.update(_names(step.outputs))
            if len(steps[-1].outputs) != 1:
                raise ValueError("its last step does not have one output")
        except (TypeError, LookupError, RecursionError) as error:
            raise ValueError(f"its steps cannot be read ({error!r:.200})") from error
        return cls(data["inputs"], steps, data.get("own_kernels") is True)


def _step(data: Any) -> Step:
    return RunPiece(**data) if "piece" in data else Multiply(**data) if "factors" in data else Attend(**data)


def _names(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{value!r:.200} is not a list of names")
    return value


def _is_whole(step: Step) -> bool:
    if isinstance(step, RunPiece):
        return type(step.piece) is int
    if isinstance(step, Multiply):
        (channels, _), (start, stop) = step.shape, step.channels
        return (
            all(type(count) is int for count in (step.factors, step.axes, *step.shape, start, stop))
            and 0 <= start < stop <= channels
            and 0 < step.factors < len(step.inputs) <= step.factors + 2
            and len(step.outputs) == 1 < step.axes
            and step.dtype in map(dtype_name, ONNX_TYPES)
            and step.gelu in (None, "none", "tanh")
        )
    return (len(step.inputs), len(step.outputs)) == (3, 1) and (step.scale is None or type(step.scale) is float)
