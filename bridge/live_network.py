"""Runs one of ComfyUI's networks on live engines, bound to its own weights."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch

from ..arch import architecture_of
from ..arch.base import Network
from ..arch.dispatch import has_control, require_finite, run_on_engine, size_needed
from ..arch.rope import RopeTables
from ..export.attention_flags import follow_attention_flag
from ..export.twin import blueprint_of, make_twin, weights_of
from ..export.weights import refuse_packed_weights
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError, BackendError, CheckError, ShortageError, UnsupportedError
from ..runtime.profile import Size
from ..runtime.splitter import Call
from . import folders, obstacles
from .live_engines import USUAL_TOKENS, EngineFamily, LiveEngine
from .resident_weights import NotResidentError, ResidentWeights
from .tampering import ModuleWatch
from .untuned import untuned_notice

logger = logging.getLogger(__name__)

_TURNS_AFTER_PYTORCH = 4  # a step's calls, in most samplers: if none ran in PyTorch, such calls have likely ended


class LiveNetwork:
    def __init__(
        self, model: Any, dtype: torch.dtype, backend: Backend, shapes: str, announce: Callable[[str], None]
    ) -> None:
        self.network: Network = model.diffusion_model
        self.dtype = dtype
        config = model.model_config.unet_config
        self.architecture = architecture_of(model, self.network)
        refuse_packed_weights(self.network)
        self._twin = make_twin(type(self.network), config, dtype)
        self.watch = ModuleWatch(blueprint_of(self._twin))
        self.backend, self._shapes, self._announce = backend, shapes, announce
        self._family: EngineFamily | None = None
        self._weights: ResidentWeights | None = None
        self._live: LiveEngine | None = None
        self._rope = RopeTables()
        self._turns_left = 0  # calls after which the engine keeps no memory
        self._failures: dict[str, str] = {}
        self._shortages: dict[str, str] = {}  # these are tried again in the next run
        self._failed_sizes: dict[Size, str] = {}  # and so are these
        self.notices: list[str] = []  # about the latest call on an engine

    def run(self, model: Any, call: Call, expects_control: bool) -> torch.Tensor:
        try:
            return self._run(model, call, expects_control)
        finally:
            if self._weights is not None:
                self._weights.end_call()

    def _run(self, model: Any, call: Call, expects_control: bool) -> torch.Tensor:
        size = size_needed(self.architecture, call, USUAL_TOKENS)
        if size in self._failed_sizes:
            raise UnsupportedError(self._failed_sizes[size])
        control = self.architecture.takes_control and (expects_control or has_control(call))
        architecture = self.architecture.for_call(call)
        if self._weights is None or not self._weights.start_call(model):
            self.release()
            self._weights = ResidentWeights(model, self.network, weights_of(self._twin), self.backend.device)
            self._family = None
        if self._family is None or self._family.architecture.variant != architecture.variant:
            self._let_go_of_engine()
            self._family = EngineFamily(
                architecture,
                self._twin,
                self.dtype,
                self._weights.tensors,
                self.backend,
                self._shapes,
                folders.cache(),
            )
        live = self._bound_engine()
        if live is None or not self._family.suits(live.manifest, size, control):
            self._let_go_of_engine()
            live = self._live = self._obtain(self._family, size, control, self._weights)
            live.bind(self._weights.tensors)
        architecture = dataclasses.replace(architecture, control=live.manifest.control)
        of_flag = follow_attention_flag(architecture, live.engine)
        takes_turns, self._turns_left = control or self._turns_left > 0, max(self._turns_left - 1, 0)
        with self._rope.lent_to(call) as call, self.watch.checked_after(self.network, obstacles.refuse):
            try:
                output = run_on_engine(
                    architecture, self.network, live.engine, live.manifest.profile, call, takes_turns
                )
            except BackendError as error:  # of a launch, or of an idle piece's start
                self._failed_sizes[size] = f"The engine failed at {size.width}x{size.height}. {error}"
                raise UnsupportedError(self._failed_sizes[size]) from error
        if self._weights.are_patched_on_the_fly():
            self.release()
            raise NotResidentError
        require_finite(output, call)
        remedy = "Set `shapes` to exact to build an engine for this size."
        of_size = untuned_notice(architecture, self.backend, live.manifest.profile, size, remedy)
        self.notices = [notice for notice in (of_flag, of_size) if notice]
        return output.to(call["x"].dtype)

    def make_way(self) -> None:
        """For a call in PyTorch, whose working memory would otherwise come on top of the engine's."""
        self._turns_left = _TURNS_AFTER_PYTORCH
        if (live := self._bound_engine()) is not None:
            live.engine.rest()

    def end_run(self) -> None:
        self._turns_left = 0
        self.release()
        self.watch.reset()
        self._shortages.clear()
        self._failed_sizes.clear()

    def release(self) -> None:
        """Let go of the weights, and give back the engine's working memory."""
        self._rope.clear()
        try:
            self._let_go_of_engine()
        finally:
            if self._weights is not None:
                self._weights.release()
                self._weights = None

    def _bound_engine(self) -> LiveEngine | None:
        is_ours = self._live is not None and self._weights is not None and self._live.bound_to is self._weights.tensors
        return self._live if is_ours else None

    def _let_go_of_engine(self) -> None:
        live, self._live = self._bound_engine(), None
        if live is not None:
            live.bind(None)

    def _obtain(self, family: EngineFamily, size: Size, control: bool, weights: ResidentWeights) -> LiveEngine:
        # A build takes minutes, so one that failed is not tried again at every step and size.
        build = family.build_key(size, control)
        with_these_patches = f"{build} {weights.patches}"
        reason = self._failures.get(build) or self._failures.get(with_these_patches) or self._shortages.get(build)
        if not reason:
            try:
                return family.obtain(size, control, weights.tensors, self._announce)
            except Exception as error:
                # Not only our own errors: a network with no declaration can fail in any way.
                logger.debug("Building an engine failed.", exc_info=True)
                reason = str(error) if isinstance(error, AnvilError) else f"{type(error).__name__}: {error}"
                if isinstance(error, ShortageError) or comfy.model_management.is_oom(error):
                    self._shortages[build] = reason
                else:
                    self._failures[with_these_patches if isinstance(error, CheckError) else build] = reason
        raise UnsupportedError(f"No engine could be built for {type(self.network).__name__}. {reason}")
