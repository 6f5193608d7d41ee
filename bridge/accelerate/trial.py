"""Runs a unit both ways on the real inputs of one call, to compare the results and the times."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_prefetch
import torch

from ...export.trace import holes
from ...export.trace.tracer import Trace
from ...runtime.errors import CheckError, UnsupportedError
from ...runtime.program.graph import leaves, mapped
from ...runtime.program.program import Program
from .report import title_of

# An engine may differ from PyTorch by this many times what a change in its inputs' last bit does to PyTorch.
_MARGIN = 3
# A GPU's fp32 and fp16 matmuls keep 10 bits, and an engine sums them in another order than PyTorch.
_LEAST_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}
_SAMPLES, _LONG_SECONDS = 3, 0.05
_CYCLES = 4e9  # more than a GPU has in a second


class Trial:
    def __init__(
        self,
        trace: Trace,
        values: list[Any],
        forward: Callable[..., Any],
        device: torch.device,
        announce: Callable[[str], None],
    ) -> None:
        self._trace, self._forward, self._device, self.announce = trace, forward, device, announce
        self._module, *self._given = values[:3]
        self._written = [values[source.index] for source in trace.writes]
        # Such layers round their rows, and a finer change would move too few values across a step to tell.
        self._is_quantized = any(holes.rounds_rows(values[node.args[0].index]) for node in trace.layers)
        self.title = title_of(self._module)
        self.overflows = False

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """These extra calls leave no mark. A node's attention may count its calls, so they use ComfyUI's."""
        args, kwargs = self._given
        tables = [each for each in (*args, *kwargs.values()) if type(each) is dict and holes.OVERRIDE in each]
        with contextlib.ExitStack() as stack:
            for options in tables:
                stack.callback(options.__setitem__, holes.OVERRIDE, options[holes.OVERRIDE])
                options[holes.OVERRIDE] = _own_attention
            # Today's ComfyUI plans a block's allocations from those of the first one.
            stack.enter_context(getattr(comfy.model_prefetch, "pause_malloc_graph", contextlib.nullcontext)())
            yield

    def checked(self, program: Program) -> Program:
        expected, tolerances = self._reference
        actual = self._run(program, *self._inputs())
        if [(each.shape, each.dtype) for each in actual] != [(each.shape, each.dtype) for each in expected]:
            raise CheckError("Its engines give results of other shapes than PyTorch does.")
        for error, tolerance in zip(map(distance, actual, expected), tolerances, strict=True):
            if not error <= tolerance:
                raise CheckError(
                    f"Its engines differ from PyTorch by {error:.2g}, where rounding explains {tolerance:.2g}. "
                    "Try another `precision`, or update TensorRT."
                )
        return program

    def timed(self, program: Program | None, counts_host: bool) -> list[float]:
        """Samples of the seconds for a call. In a sampler the host runs ahead, so only the slower of the two counts."""

        def sample() -> float:
            given = self._inputs()
            self._wait()
            start = time.perf_counter()
            self._run(program, *given)
            host = time.perf_counter() - start
            self._wait()
            if (whole := time.perf_counter() - start) > 4 * host or self._device.type != "cuda":
                return whole
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(int(min(host, _LONG_SECONDS) * _CYCLES))  # until the whole call is queued
            before.record()
            self._run(program, *given)
            after.record()
            after.synchronize()
            return float(max(before.elapsed_time(after) / 1e3, host * counts_host))

        first = sample()
        return [first, *(sample() for _ in range(1 if first > _LONG_SECONDS else _SAMPLES - 1))]

    @functools.cached_property
    def _reference(self) -> tuple[list[torch.Tensor], list[float]]:
        expected = self._run(None, *self._inputs())
        if not all(each.isfinite().all() for each in expected):
            self.overflows = True
            raise UnsupportedError("Its result has NaN or infinite values in PyTorch too. Lower a LoRA's strength.")
        noise = map(distance, self._run(None, *self._inputs(nudged=True)), expected)
        return expected, [max(_LEAST_TOLERANCE[self._device.type], _MARGIN * each) for each in noise]

    def _inputs(self, nudged: bool = False) -> tuple[Any, Any, list[torch.Tensor]]:
        """With copies of the tensors that the call writes to, which come last."""
        copies: dict[int, torch.Tensor] = {}

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
                if nudged and leaf.is_floating_point() and leaf.ndim > 1:
                    coarse = torch.bfloat16 if self._is_quantized else leaf.dtype
                    copies[id(leaf)] = (leaf * (1 - torch.finfo(coarse).eps / 3)).to(coarse).to(leaf.dtype)
                elif any(leaf is each for each in self._written):
                    copies[id(leaf)] = torch.empty_strided(
                        leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device
                    ).copy_(leaf)
            return copies.get(id(leaf), leaf)

        args, kwargs = mapped(copied, self._given)
        if any(id(each) not in copies for each in self._written):
            raise UnsupportedError("It writes to a tensor inside another object, so it cannot be tried twice.")
        return args, kwargs, [copies[id(each)] for each in self._written]

    def _run(self, program: Program | None, args: Any, kwargs: Any, written: list[torch.Tensor]) -> list[torch.Tensor]:
        if program is None:
            result = self._forward(*args, **kwargs)
        elif (values := self._trace.guards.passed_by([self._module, args, kwargs, []])) is None:
            raise UnsupportedError("What it reads changes as it runs.")
        else:
            result = run_program(program, values)
        found = leaves(mapped(lambda leaf: vars(leaf) if dataclasses.is_dataclass(leaf) else leaf, result))
        return [each for each in (*found, *written) if isinstance(each, torch.Tensor)]

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def run_program(program: Program, values: list[Any]) -> Any:
    try:
        return program(values)
    finally:
        holes.release(values[3])


def _own_attention(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if not expected.is_floating_point():
        return float(not torch.equal(actual, expected))
    size = functools.partial(torch.linalg.vector_norm, dtype=torch.promote_types(expected.dtype, torch.float32))
    return float(size(actual - expected) / size(expected).clamp(min=1e-30))
