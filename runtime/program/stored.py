"""A partitioned graph as a bundle stores it: JSON steps on named values. docs/contributing describes it."""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..dtypes import named_dtype
from ..engine import Plan

STEPS = "steps"
WEIGHT = "weight/"  # before a constant's name, if it lies beside the subgraphs' plans

# In a fixed order, so that every run picks the same kernel.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    """All are rows x tokens x heads x width."""
    with sdpa_kernel(_KERNELS, set_priority=True):
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)


_OF_TORCH = ("arange", "cat", "empty", "flatten", "full", "narrow", "reshape", "stack", "zeros")
_OF_ATEN = (
    "alias", "permute", "slice", "expand", "repeat", "flip", "cat", "clone", "_to_copy", "full", "constant_pad_nd",
    "mean", "sum", "amax", "gelu", "native_layer_norm", "convolution",
)  # fmt: skip
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "linear": functional.linear,
    "interpolate": functional.interpolate,
    "group_norm": functional.group_norm,
    **{name: getattr(torch, name) for name in _OF_TORCH},
}
ARITHMETIC: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(map(operator.index, factors)),  # a list times a number would fill the RAM
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Min": min,
    "Max": max,
}


def op_named(name: str) -> Callable[..., Any]:
    """A file may come from anyone, so of PyTorch's ops it can name only those that check what they read."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    _, packet, overload = name.split(".")
    op: Any = getattr(getattr(torch.ops.aten, packet), overload)
    if op._schema.is_mutable or not (torch.Tag.pointwise in op.tags or packet in _OF_ATEN):
        raise ValueError(f"{name:.80} is not allowed")
    return op  # type: ignore[no-any-return]


class Step(NamedTuple):
    op: int | str  # a subgraph's number, or a name for `op_named`
    args: list[Any]
    outputs: list[str]
    kwargs: dict[str, Any] = {}  # noqa: RUF012

    @property
    def inputs(self) -> list[str]:
        return list(_values_in([self.args, *self.kwargs.values()]))


class StoredProgram(NamedTuple):
    """Its result is the last step's one output."""

    inputs: dict[str, str | None]  # weights too, each with its dtype unless only a subgraph's plan has that
    steps: list[Step]

    @property
    def subgraphs(self) -> list[int]:
        return sorted({step.op for step in self.steps if isinstance(step.op, int)})

    def to_tensor(self) -> torch.Tensor:
        text = json.dumps({"inputs": self.inputs, "steps": [step._asdict() for step in self.steps]})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_json(cls, data: Any) -> "StoredProgram":
        return cls(dict(data["inputs"]), [Step(**step) for step in data["steps"]])

    def checked(self) -> "StoredProgram":
        known = set(self.inputs)
        for dtype in filter(None, self.inputs.values()):
            named_dtype(dtype)
        for step in self.steps:
            if isinstance(step.op, str):
                op_named(step.op)
            is_whole = isinstance(step.op, str) or (type(step.op) is int and len(step.inputs) == len(step.args))
            writes = "out" in step.kwargs  # PyTorch's functions would overwrite that value, even a weight
            if writes or not (is_whole and known.issuperset(step.inputs)):
                raise ValueError(f"its step {step!r:.200} cannot run")
            known.update(step.outputs)
        if len(self.steps[-1].outputs) != 1:
            raise ValueError("its last step does not have one output")
        return self


def decoded(argument: Any, read: Callable[[str], Any], shapes: Mapping[str, Any], device: torch.device) -> Any:
    """`read` gives what stands for a named value, and `shapes` are those of the program's inputs."""
    if isinstance(argument, list):
        return [decoded(each, read, shapes, device) for each in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    if kind in ARITHMETIC:
        return ARITHMETIC[kind](*decoded(content, read, shapes, device))
    if kind == "side":
        return shapes[content[0]][content[1]]
    return device if kind == "device" else {"value": read, "dtype": named_dtype}[kind](content)


def subgraph_prefix(index: int) -> str:
    return f"piece{index}/"


def part_of_plan(plan: Plan, prefix: str) -> Plan:
    return {name.removeprefix(prefix): tensor for name, tensor in plan.items() if name.startswith(prefix)}


def json_in(tensor: torch.Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def _values_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, dict) and "value" in argument:
        yield argument["value"]
    for each in argument if isinstance(argument, list) else ():
        yield from _values_in(each)
