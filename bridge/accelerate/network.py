"""Compiled modules outside a sampler: those of an upscaler, an interpolator or a VAE."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...arch.adapters import Adapter
from ...export.passes.kernel_choice import ENGINE
from ...runtime.engine import Backend
from ..feedback import Status, current_node
from .attention import fastest_exact_attention
from .compiler import compiler_for
from .report import Report
from .unit import Run, Unit, installed, stopped

NOT_FINITE = "The engines gave NaN or infinite values."
_KEPT_SIZES = 64  # a tiled clip has one for each level of its VAE, at each edge


class Engines:
    """One node's. With `whole`, layers are always inside the engines, as many small ones would be slow to build."""

    def __init__(self, backend: Backend, stops: bool = False, static: bool = False, whole: bool = False) -> None:
        self.backend, self.stops = backend, stops
        self.status, self.static, self.whole = Status(current_node()), static, whole
        self.report = Report(self.status, str(self.backend.built_with))  # of the latest call
        self.size, self.is_paused = torch.Size(), False  # the first is that of static engines

    @contextlib.contextmanager
    def reporting(self) -> Iterator[Report]:
        """Around one call of a node."""
        self.report = Report(self.status, str(self.backend.built_with))
        with self.status.failing():
            try:
                yield self.report
            finally:
                self.report.conclude()

    @contextlib.contextmanager
    def running(self, modules: Iterable[torch.nn.Module], size: Sequence[int] = ()) -> Iterator[None]:
        self.size, self.is_paused = torch.Size(size), False
        compiler = compiler_for(self.backend, self.static, self.stops, ENGINE if self.whole else None)
        run = Run(compiler, self.report, self.stops, kept_sizes=_KEPT_SIZES)
        try:
            units = (_SizedUnit(each, run, self) for each in modules)
            with fastest_exact_attention(self.backend.device), installed(units):
                yield
        finally:
            compiler.save_kernels()

    def give_up(self, title: str, reason: str) -> None:
        """What ran on engines in this call is thrown away."""
        if self.stops:
            raise stopped(reason)
        self.report.counts.clear()
        self.report.in_pytorch(title, reason)


class _SizedUnit(Unit):
    """Tiles and chunks differ in size within one call of a node, and each size makes its own choice."""

    def __init__(self, module: torch.nn.Module, run: Run, engines: Engines) -> None:
        self._unit, self._run, self._engines, self._is_inside = Unit(module, run), run, engines, False
        self.module = module.block if isinstance(module, Adapter) else module

    def __call__(self, own_forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_inside or self._engines.is_paused:  # the first is an adapter calling its block
            return own_forward(*args, **kwargs)
        first = next(iter((*args, *kwargs.values())), None)
        self._run.latent = self._engines.size or getattr(first, "shape", torch.Size())
        if not isinstance(adapter := self._unit.module, Adapter):
            return self._unit(own_forward, args, kwargs)
        self._is_inside = True
        try:
            return adapter.call(lambda *args, **kwargs: self._unit(adapter.forward, args, kwargs), *args, **kwargs)
        finally:
            self._is_inside = False
