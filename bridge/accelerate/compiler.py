"""Chooses, for a traced call, which partition runs it, or that PyTorch does."""

import functools
import logging
import math
import re
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import torch

from ...export.passes.kernel_choice import ATTENTION, MATMULS, PYTORCH
from ...export.trace import holes
from ...runtime.cache import key_of
from ...runtime.engine import Backend
from ...runtime.errors import AnvilError, ShortageError
from ...runtime.program.graph import Node, evaluated
from ...runtime.program.program import Program
from ...runtime.program.subgraph import Subgraph
from .. import folders
from ..feedback import check_cancel, log
from .attention import cudnn_is_faster
from .candidates import Partitioner, pytorch_attends_faster, subgraphs_in
from .kinds import Kind, Match, Traced, recent
from .timings import Timings
from .trial import Trial

logger = logging.getLogger(__name__)

TOO_LITTLE_MEMORY = "There was too little memory for its engines. Use a smaller size or batch, or close other programs."
_NO_MEMORY = re.compile("out ?of ?memory", re.IGNORECASE)  # in TensorRT's messages
_KEPT_SIZES = 16
_MOST_LOSSES, _CLEARLY, _FAR_LARGER = 2, 1.2, 8


@dataclass
class Conditions:
    """Of one sampler."""

    started: float = field(default_factory=time.time)
    until: float = math.inf  # when the first of its choices expires
    counts_host: bool = True  # not where a CUDA graph hides the host's time
    # By class of block and candidate, the sizes at which it has lost since it last won.
    losses: dict[Any, list[int]] = field(default_factory=lambda: defaultdict(list))
    mixes: dict[Traced, list[Any]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class Choice:
    program: Program | None
    reason: str = ""  # for PyTorch
    has_failed: bool = False
    seconds: tuple[float, float] = (0.0, 0.0)  # PyTorch's, and the program's
    until: float = math.inf  # a sampler that starts after this time chooses again


class Compiler:
    def __init__(self, backend: Backend, static: bool, insists: bool, attention: str, matmuls: str) -> None:
        """If it `insists`, an engine that matches is used even where it is slower."""
        self.backend, self._static, self._partitioner = backend, static, Partitioner(backend, attention, matmuls)
        self._times = backend.device.type == "cuda"
        self._insists = insists or not self._times
        self._kinds: dict[type, OrderedDict[Any, Kind]] = defaultdict(OrderedDict)  # by the latent's shape, if static
        # By network, the kinds of call that a CUDA graph has answered rightly.
        self.recorded: weakref.WeakKeyDictionary[Any, OrderedDict[Any, Any]] = weakref.WeakKeyDictionary()
        self._unsaved: set[Subgraph] = set()
        self._retired: list[Program | None] = []  # so that the next sampler finds their contexts

    def kind(self, module: torch.nn.Module, latent: torch.Size, kept: int) -> Kind:
        """With static shapes, only what changes at one size of latent becomes symbolic: the prompt's length."""
        kinds, key = self._kinds[type(module)], latent if self._static else None
        return recent(kinds, key, lambda: Kind(self.backend.device, self._static), kept)

    def choose(self, match: Match, trial: Callable[[], Trial], conditions: Conditions) -> Choice:
        forms = self._partitioner.forms(match, conditions.mixes[match.traced])
        key, choices = (match.size, forms, conditions.counts_host), match.traced.choices
        if key in choices and choices[key].until < conditions.started:
            del choices[key]
        choice: Choice = recent(choices, key, lambda: self._try(match, forms, trial(), conditions), _KEPT_SIZES)
        conditions.until = min(conditions.until, choice.until)
        return choice

    def save_kernels(self) -> None:
        self._retired.clear()
        while self._unsaved:
            self._unsaved.pop().save_kernels()

    def forget_choices(self) -> None:
        self.recorded.clear()
        for kinds in self._kinds.values():
            for kind in kinds.values():
                for traced in kind._traces:
                    self._retired += (each.program for each in traced.choices.values())
                    traced.choices.clear()

    def _try(self, match: Match, forms: tuple[Any, ...], trial: Trial, conditions: Conditions) -> Choice:
        trial.announce(f"Checking {trial.title}.")
        try:
            with trial.apart():
                return self._fastest(match, self._partitioner.candidates(match, forms), trial, conditions)
        except Exception as error:
            reason = explained(error)
            # With more memory or other weights, it may well succeed.
            is_passing = reason == TOO_LITTLE_MEMORY or trial.overflows
            return Choice(None, reason, True, until=time.time() if is_passing else math.inf)

    def _fastest(self, match: Match, candidates: dict[str, list[Node]], trial: Trial, conditions: Conditions) -> Choice:
        if not candidates:
            return Choice(None, "It has no steps that an engine could fuse.")
        counts_host, losses, cls = conditions.counts_host, conditions.losses, type(match.values[0])
        largest = max(math.prod(evaluated(node.outputs[0].shape, match.sizes)) for node in match.traced.trace.nodes)
        timings = Timings(key_of(self._timings_key(match, candidates, largest), counts_host), folders.cache())
        is_known = bool(timings.seconds)
        # A UNet has a dozen widths of one block, and a candidate costs seconds for each.
        # A loss says nothing of a far larger block, as in a decoder: the small one may have waited for the host.
        lost = {name: sum(largest < _FAR_LARGER * size for size in losses[cls, name]) for name in candidates}
        hopeless = [name for name in candidates if lost[name] >= _MOST_LOSSES]
        known = sorted(timings.seconds.keys() & candidates, key=timings.seconds.__getitem__)
        names = list(dict.fromkeys([*known, *sorted(candidates, key=hopeless.__contains__)]))
        if is_known and not self._insists and timings.seconds[PYTORCH] <= timings.seconds[names[0]]:
            return _slower(timings, names[0])
        programs, failure = dict[str, Program](), ""
        for name in names:
            if programs and (is_known or not self._times or name in hopeless):
                break
            try:
                programs[name] = trial.checked(self._program(match, candidates[name], trial))
            except Exception as error:
                failure = explained(error)
                log(f"{trial.title} cannot run with its {name}. {failure}", logging.WARNING)
        if not programs:
            raise AnvilError(failure)
        if not (is_known and programs.keys() <= timings.seconds.keys()):
            samples = {name: trial.timed(each, counts_host) for name, each in {PYTORCH: None, **programs}.items()}
            timings.record(samples, lacks_some=failure == TOO_LITTLE_MEMORY)
            log(f"{trial.title} takes {timings}.")
        best = min(programs, key=timings.seconds.__getitem__)
        seconds = timings.seconds[PYTORCH], timings.seconds[best]
        for name in programs if len(programs) > 1 else ():
            has_lost = timings.seconds[name] > _CLEARLY * seconds[1]
            losses[cls, name] = [*losses[cls, name], largest] if has_lost else []
        if seconds[0] <= seconds[1] and not self._insists:
            return _slower(timings, best)
        return Choice(programs[best], seconds=seconds, until=timings.until)

    def _program(self, match: Match, steps: list[Node], trial: Trial) -> Program:
        trace, cache = match.traced.trace, folders.cache()
        values = [value for node in trace.nodes for value in node.outputs]
        ends = functools.cache(lambda: trace.symbols.ends(match.sizes, values))
        announce = functools.cache(trial.announce)

        def progress(fraction: float) -> None:
            check_cancel()
            announce(f"Building engines, once, for {trial.title} with {self.backend.built_with}.")

        self._unsaved.update(subgraphs := subgraphs_in(steps))
        launchers = {each: each.launcher(self.backend, cache, ends, match.sizes, progress) for each in subgraphs}
        return Program(steps, trace.result, match.sizes, launchers)

    def _timings_key(self, match: Match, candidates: dict[str, list[Node]], largest: int) -> str:
        trace = match.traced.trace
        found = [match.values[node.args[0].index] for node in trace.layers]
        formats = [
            (type(each).__module__, vars(each).get("quant_format"), getattr(holes.weight_of(each), "dtype", 0))
            for each in found
        ]
        graphs = {name: [each.key for each in subgraphs_in(steps)] for name, steps in candidates.items()}
        return key_of(self.backend.built_with, torch.__version__, graphs, formats, largest.bit_length() // 2)


def explained(error: Exception) -> str:
    """Why an engine failed. Cancel is raised again."""
    if isinstance(error, comfy.model_management.InterruptProcessingException):
        raise error
    logger.debug("An engine failed.", exc_info=True)
    if isinstance(error, ShortageError) or comfy.model_management.is_oom(error) or _NO_MEMORY.search(str(error)):
        return TOO_LITTLE_MEMORY
    return str(error) if isinstance(error, AnvilError) else f"Its engines failed: {type(error).__name__} {error!s:.300}"


def _slower(timings: Timings, name: str) -> Choice:
    ratio = timings.seconds[name] / timings.seconds[PYTORCH]
    return Choice(None, f"PyTorch is faster on this GPU: engines took {ratio:.2f} times as long.", until=timings.until)


_compilers: dict[Any, Compiler] = {}


def compiler_for(backend: Backend, static: bool, insists: bool, matmuls: str | None = None) -> Compiler:
    """One for all nodes with these settings, so that what it has found lasts as long as the process."""
    settings = static, insists, ATTENTION.setting, matmuls or MATMULS.setting
    key = backend.built_with, backend.device, folders.cache().folder, *settings
    return _compilers.get(key) or _compilers.setdefault(key, Compiler(backend, *settings))


def forget_choices() -> None:
    """Everything is timed again, on the engines that there are. For a benchmark that built them on a busy GPU."""
    for compiler in _compilers.values():
        compiler.forget_choices()
    for entry in folders.cache().entries():
        if entry.path.suffix == ".timings":
            entry.path.unlink()
    pytorch_attends_faster.cache_clear()
    cudnn_is_faster.cache_clear()
