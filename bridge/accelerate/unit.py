"""A compiled module's forward: on engines where they match and are faster, and otherwise its own."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...arch.units import parts_of, work_of
from ...runtime.errors import AnvilError, BackendError, UnsupportedError
from ..feedback import check_cancel
from .compiler import TOO_LITTLE_MEMORY, Choice, Compiler, Conditions, explained
from .kinds import Traced
from .report import WORK, Report, title_of
from .trial import Trial, run_program


@dataclass
class Run:
    """What the units of one sampler share."""

    compiler: Compiler
    report: Report
    stops: bool  # at a failed engine
    latent: torch.Size = field(default_factory=torch.Size)  # the shape of the present call's
    kept_sizes: int = 4  # of static engines, for each class of block
    has_overflowed: bool = False
    is_paused: bool = False  # for a call that only times PyTorch
    is_recording: bool = False  # a CUDA graph
    conditions: Conditions = field(default_factory=Conditions)


class Unit:
    def __init__(self, module: torch.nn.Module, run: Run, is_part: bool = False) -> None:
        self.module, self._run, self._is_part = module, run, is_part
        self._title, self._work = title_of(module), work_of(module)
        self._uncounted = 0  # of the work in this call of its block, as a patch may call a part again and again
        self._latest: Traced | None = None
        self._passed_over: set[torch.Size] = set()  # the latents for which its own forward was chosen

    def __call__(self, own_forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, compiler = self._run, self._run.compiler
        check_cancel()
        if run.is_paused:
            return own_forward(*args, **kwargs)
        if not self._is_part:
            run.report.counts[WORK] += self._work
            self._uncounted = self._work
        if run.has_overflowed or run.latent in self._passed_over:
            return own_forward(*args, **kwargs)
        try:
            kind = compiler.kind(self.module, run.latent, run.kept_sizes)
            match = kind.match([self.module, args, kwargs, []], self._latest, self._announce_trace)
            self._latest, trace = match.traced, match.traced.trace
            reason = str(trace.failure or "")
        except UnsupportedError as error:
            reason = str(error)
        if reason:
            run.report.in_pytorch(self._title, reason)
            for part in self._parts:
                part._uncounted = part._work
            with installed(self._parts):
                return own_forward(*args, **kwargs)

        def trial() -> Trial:
            self._refuse_if_recording()
            return Trial(trace, match.values, own_forward, compiler.backend.device, run.report.announce)

        choice = compiler.choose(match, trial, run.conditions)
        if choice.program is not None:
            try:
                result = run_program(choice.program, match.values)
            except Exception as error:
                if run.is_recording:
                    raise  # the recording's fault
                self._give_up(choice, error)
            else:
                run.report.on_engines(self._uncounted, *choice.seconds)
                self._uncounted = 0
                return result
        if choice.has_failed or not self._is_part:
            run.report.in_pytorch(self._title, choice.reason)
        if choice.has_failed and run.stops:
            raise stopped(f"Engines cannot run {self._title}. {choice.reason}")
        self._passed_over.add(run.latent)
        return own_forward(*args, **kwargs)

    @functools.cached_property
    def _parts(self) -> list["Unit"]:
        return [Unit(part, self._run, is_part=True) for part in parts_of(self.module)]

    def _announce_trace(self) -> None:
        self._refuse_if_recording()
        self._run.report.announce(f"Tracing {self._title}.")

    def _refuse_if_recording(self) -> None:
        if self._run.is_recording:
            raise BackendError("A block has to be checked first.")

    def _give_up(self, choice: Choice, error: Exception) -> None:
        """Until the next sampler. A program writes to its arguments last, so PyTorch can start again from them."""
        reason = explained(error)
        if not isinstance(error, AnvilError) and reason != TOO_LITTLE_MEMORY:
            raise error  # a hole's, which PyTorch would meet too
        choice.program, choice.reason, choice.has_failed, choice.until = None, reason, True, time.time()


def stopped(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{reason} Set `on_unsupported` to pytorch to run it in PyTorch.")


def require_engines(report: Report) -> None:
    if not report.share:
        raise stopped(f"Nothing ran on engines. {report.reasons()}")


@dataclass(unsafe_hash=True)
class _Override:
    """A module's `forward` for one call of the network. If a node keeps it longer, it is the module's own again."""

    unit: Unit
    replaced: Any
    is_live: bool = field(default=True, compare=False)

    @property
    def own_forward(self) -> Any:
        """Looked up late, as a node may change the class during the call."""
        return self.replaced or type(self.unit.module).forward.__get__(self.unit.module)

    @torch.compiler.disable  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.unit(self.own_forward, args, kwargs) if self.is_live else self.own_forward(*args, **kwargs)


@contextlib.contextmanager
def installed(units: Iterable[Unit]) -> Iterator[None]:
    """For one call only, as the modules are shared with models that are not accelerated."""
    overrides = [_Override(unit, vars(unit.module).get("forward")) for unit in units]
    for override in overrides:
        vars(override.unit.module)["forward"] = override
    try:
        yield
    finally:
        for override in reversed(overrides):
            own, override.is_live = vars(override.unit.module), False
            if own.get("forward") is override:  # or a node has put its own there meanwhile
                own.pop("forward")
                own.update({"forward": override.replaced} if override.replaced else {})
