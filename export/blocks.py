"""Finds a network's repeated blocks, so that each kind is traced once and a placeholder stands for it elsewhere."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ..arch.base import BLOCK_RUNNER, Network
from .twin import META, Blueprint, settings_of, weights_of

DOMAIN = "anvil"
_ATTENTION = "optimized_attention_override"  # the one option that reaches a block's result
_LABELS = ("layer_id",)  # settings that number a block, and that it never reads
_PLAIN = (type(None), bool, int, float, str)

Work = Callable[..., Any]  # takes the block, then its arguments


class _Result(NamedTuple):
    """Each output has the shape of just one input, so that its shape is known at any size."""

    structure: Any
    like: list[int]
    dtypes: list[torch.dtype]

    def of(self, tensors: list[torch.Tensor]) -> Any:
        outputs = [torch.empty_like(tensors[at], dtype=dtype) for at, dtype in zip(self.like, self.dtypes, strict=True)]
        return pytree.tree_unflatten(outputs, self.structure)


class Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Kind:
    """Blocks that compute the same thing from different weights, and the call of the first."""

    name: str
    block: Network
    path: str
    work: Work
    structure: Any
    arguments: list[Any]  # flat; a tensor or a length that varies is a slot, which `run` fills
    slots: list[int]
    lengths: list[int]  # those slots that are lengths. Each comes as a tensor of that length.
    examples: list[Example]
    dynamic: list[list[int]]
    outputs: int

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        arguments = list(self.arguments)
        for slot, tensor in zip(self.slots, tensors, strict=True):
            # A copy, because blocks add to their inputs in place.
            arguments[slot] = tensor.shape[0] if slot in self.lengths else tensor.clone()
        args, kwargs = pytree.tree_unflatten(arguments, self.structure)
        return list(pytree.tree_leaves(self.work(self.block, *args, **kwargs)))


class RepeatedBlocks:
    """Run the network on `meta` while `surveying`, then trace it while `standing_in`, and then trace each kind."""

    def __init__(self, twin: Network, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self._paths = {
            block: f"{name}.{index}"
            for name, module in twin.named_modules()
            if isinstance(module, torch.nn.ModuleList)
            for index, block in module.named_children()
        }
        self._surveyed: dict[Network, tuple[str, list[Any]]] = {}
        self._results: dict[str, _Result | None] = {}
        self._counts: Counter[str] = Counter()
        self._inside_block = False
        self.kinds: dict[str, Kind] = {}

    def surveying(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self._intercepting(self._survey)

    def standing_in(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self._intercepting(self._stand_in)

    def weights_outside(self) -> dict[str, torch.Tensor]:
        """Even an input that nothing reads slows a trace down."""
        paths = tuple(f"{self._paths[block]}." for block in self._surveyed if self._repeated_result(block))
        return {name: weight for name, weight in self._weights.items() if not name.startswith(paths)}

    def _repeated_result(self, block: Network) -> _Result | None:
        signature, _ = self._surveyed.get(block, ("", None))
        return self._results.get(signature) if self._counts[signature] > 1 else None

    @contextlib.contextmanager
    def _intercepting(self, handle: Work) -> Iterator[dict[str, Any]]:
        """Gives the options to run the network with."""

        def outermost(block: Network, work: Work, /, *args: Any, **kwargs: Any) -> Any:
            if self._inside_block:
                return work(block, *args, **kwargs)
            self._inside_block = True
            try:
                return handle(block, work, args, kwargs)
            finally:
                self._inside_block = False

        try:
            for block in self._paths:
                block.forward = functools.partial(outermost, block, type(block).forward)
            yield {BLOCK_RUNNER: outermost}
        finally:
            for block in self._paths:
                vars(block).pop("forward", None)

    def _survey(self, block: Network, work: Work, args: Any, kwargs: Any) -> Any:
        arguments, structure = _flat(args, kwargs)
        if not all(isinstance(each, (torch.Tensor, *_PLAIN)) or _is_options(each) for each in arguments):
            return work(block, *args, **kwargs)
        weights = {name: _described(self._weights[f"{self._paths[block]}.{name}"]) for name in weights_of(block)}
        signature = repr((work, _layout(block), weights, structure, list(map(_described, arguments))))
        if self._surveyed.setdefault(block, (signature, arguments))[0] != signature:
            self._results[self._surveyed[block][0]] = None  # one block, called in two ways
        self._counts[signature] += 1
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if known := self._results.get(signature):
            return known.of(tensors)
        output = work(block, *args, **kwargs)
        self._results.setdefault(signature, _result_of(output, tensors))
        return output

    def _stand_in(self, block: Network, work: Work, args: Any, kwargs: Any) -> Any:
        if (result := self._repeated_result(block)) is None:
            return work(block, *args, **kwargs)
        signature, examples = self._surveyed[block]
        arguments, structure = _flat(args, kwargs)
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        slots = [slot for slot, each in enumerate(arguments) if isinstance(each, torch.Tensor | torch.SymInt)]
        lengths = [slot for slot in slots if isinstance(arguments[slot], torch.SymInt)]
        inputs = [tensors[0].new_zeros(arguments[slot]) if slot in lengths else arguments[slot] for slot in slots]
        dynamic = [[axis for axis, side in enumerate(each.shape) if _varies(side)] for each in inputs]
        key, path = repr((signature, slots, dynamic)), self._paths[block]
        if key not in self.kinds:
            given = [
                Example((examples[slot],) if slot in lengths else examples[slot].shape, each.dtype)
                for slot, each in zip(slots, inputs, strict=True)
            ]
            name, count = f"Block{len(self.kinds)}", len(result.like)
            self.kinds[key] = Kind(name, block, path, work, structure, examples, slots, lengths, given, dynamic, count)
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{self.kinds[key].name}",
            inputs,
            {"path": path},
            dtypes=result.dtypes,
            shapes=[tensors[at].shape for at in result.like],
            version=1,
        )
        return pytree.tree_unflatten([each.to(META) for each in outputs], result.structure)


def _is_options(value: Any) -> bool:
    return isinstance(value, dict) and _ATTENTION in value


def _flat(args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    arguments, structure = pytree.tree_flatten((args, kwargs), _is_options)
    return [{_ATTENTION: each[_ATTENTION]} if _is_options(each) else each for each in arguments], structure


def _layout(block: Network) -> Blueprint:
    return {
        name: (type(module), {key: value for key, value in settings_of(module).items() if key not in _LABELS})
        for name, module in block.named_modules(remove_duplicate=False)
    }


def _described(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _varies(side: int | torch.SymInt) -> bool:
    return isinstance(side, torch.SymInt) and not side.node.expr.is_number


def _result_of(output: Any, tensors: list[torch.Tensor]) -> _Result | None:
    outputs, structure = pytree.tree_flatten(output)
    shapes = [tensor.shape for tensor in tensors]
    if not all(isinstance(each, torch.Tensor) and shapes.count(each.shape) == 1 for each in outputs):
        return None
    return _Result(structure, [shapes.index(each.shape) for each in outputs], [each.dtype for each in outputs])
