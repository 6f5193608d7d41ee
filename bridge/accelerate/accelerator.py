"""What AnvilAccelerate does: ComfyUI's own loop runs, and its blocks are compiled modules for each call."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...arch.control import controls_in
from ...arch.units import blocks_of
from ...export.trace.functions import is_native
from ...runtime.engine import Backend
from ...runtime.errors import AnvilError, BackendError
from ..feedback import Status, announce, current_node
from ..load.patcher import EnginePatcher
from ..settings import FP8_PRECISION, INT8_PRECISION, PRECISIONS, backend_for, engine_dtype
from ..unsupported import OUR_KEY
from .attention import fastest_exact_attention
from .compiler import compiler_for
from .cuda_graph import GraphedUNet
from .fp8 import in_fp8
from .report import ON_ENGINES, WORK, Report, title_of
from .unit import Run, Unit, installed, require_engines, stopped

PYTORCH, ERROR = "pytorch", "error"
ANY, EXACT = "any", "exact"
_Compiled = tuple[list[Unit], GraphedUNet | None]
_Sampling = tuple[Run, list[Unit], GraphedUNet | None]


def accelerate(
    patcher: Any, backend: str = "auto", on_unsupported: str = PYTORCH, shapes: str = ANY, precision: str = "auto"
) -> Any:
    stops = stops_at(on_unsupported)
    if shapes not in (ANY, EXACT):
        raise AnvilError(f"`shapes` is '{shapes}'. Choose {ANY} or {EXACT}.")
    if isinstance(patcher, EnginePatcher):
        text = "This MODEL is an engine already, so it passes through unchanged."
        announce(f"{text} To use this node, give it the checkpoint's loader in place of the engine.", logging.WARNING)
        return patcher
    opened = backend_beside_weights(patcher, backend)
    dtype = engine_dtype(torch.float16, precision, opened)
    if precision == INT8_PRECISION:
        raise AnvilError("An int8 file stays in int8 with `precision` auto, and no other is converted. Choose auto.")
    clone = (in_fp8(patcher) if precision == FP8_PRECISION else patcher).clone()
    if PRECISIONS[precision] and dtype != (clone.get_model_object("manual_cast_dtype") or clone.model_dtype()):
        clone.set_model_compute_dtype(dtype)
    for table in (*clone.wrappers.values(), *clone.callbacks.values()):
        table.pop(OUR_KEY, None)  # an earlier Accelerate node's
    accelerator = Accelerator(opened, stops, shapes == EXACT, current_node())
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, OUR_KEY, accelerator.apply_model)
    clone.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, OUR_KEY, accelerator.calc_cond_batch)
    clone.add_callback_with_key(CallbacksMP.ON_PRE_RUN, OUR_KEY, accelerator.start_run)
    clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, OUR_KEY, accelerator.end_run)
    clone.set_attachments(OUR_KEY, accelerator)
    return clone


def stops_at(on_unsupported: str) -> bool:
    if on_unsupported not in (PYTORCH, ERROR):
        raise AnvilError(f"`on_unsupported` is '{on_unsupported}'. Choose {PYTORCH} or {ERROR}.")
    return on_unsupported == ERROR


def backend_beside_weights(patcher: Any, name: str) -> Backend:
    backend = backend_for(patcher, name)
    if backend.device != patcher.load_device:
        raise BackendError(
            f"{backend.built_with} cannot read the model's weights on '{patcher.load_device}'. "
            "Set `backend` to auto, or install onnxruntime-gpu."
        )
    return backend


class Accelerator:
    def __init__(self, backend: Backend, stops: bool, static: bool, node: str | None) -> None:
        self._backends, self._name = {backend.device: backend}, backend.built_with.backend
        self._stops, self._static, self._status = stops, static, Status(node)
        self._runs: dict[Any, _Sampling] = {}  # by model, as each GPU has a copy
        self._controls: dict[torch.nn.Module, _Compiled] = {}  # of this sampler's ControlNets
        self.report = Report(self._status, str(backend.built_with))  # of the latest sampler

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """Some packs copy a sampler's options, which hold this one's methods."""
        return self

    def start_run(self, patcher: Any) -> None:
        if patcher.load_device not in self._backends:  # a later node chose another GPU
            self._backends[patcher.load_device] = backend_beside_weights(patcher, self._name)
        self.report = Report(self._status, str(self._backends[patcher.load_device].built_with))
        self._close_runs()

    def end_run(self, patcher: Any) -> None:
        has_run = bool(self._runs)
        self._close_runs()
        if has_run:
            self.report.conclude()

    def _close_runs(self) -> None:
        while self._controls:
            if (graph := self._controls.popitem()[1][1]) is not None:
                graph.close()
        while self._runs:
            run, _, graph = self._runs.popitem()[1]
            if graph is not None:
                graph.close()
            run.compiler.save_kernels()

    def calc_cond_batch(self, executor: Any, model: Any, conds: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """ControlNets run in here, but outside the model's call."""
        call = functools.partial(executor, model, conds, x, *args, **kwargs)
        if not (networks := list(dict.fromkeys(_control_networks(model, conds)))):
            return call()
        run, _, _ = self._runs.get(model) or self._begin(model, x.device)
        run.latent, had_overflowed = x.shape, run.has_overflowed
        with self._status.failing(), fastest_exact_attention(x.device), ExitStack() as stack:
            for network in networks:
                if network not in self._controls:
                    self._controls[network] = _compiled(network, run)
                units, graph = self._controls[network]
                stack.enter_context(installed(units))
                if graph and not had_overflowed:
                    stack.enter_context(graph.installed())
            output = call()
        return call() if run.has_overflowed and not had_overflowed else output  # the NaN may have been a ControlNet's

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with self._status.failing():
            return self._apply_model(executor, args, kwargs)

    def _apply_model(self, executor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, x = executor.class_obj, args[0] if args else kwargs["x"]
        run, units, graph = self._runs.get(model) or self._begin(model, x.device)
        run.latent, work_before = x.shape, self.report.counts[ON_ENGINES]
        spare = _with_own_residuals(args, kwargs)
        with fastest_exact_attention(x.device), installed(units), graph.installed() if graph else nullcontext():
            output = executor(*args, **kwargs)
        if units and not self.report.counts[WORK]:
            self.report.in_pytorch("Every block", "A node runs its own code instead. Remove it to use engines.")
        if self._stops:
            require_engines(self.report)
        has_engines = self.report.counts[ON_ENGINES] and not run.has_overflowed  # a ControlNet's count too
        if has_engines and not output.isfinite().all() and x.isfinite().all():
            reason = "The engines gave NaN or infinite values. Lower a LoRA's strength, or set `precision` to bf16."
            if self._stops:
                raise stopped(reason)
            self.report.counts[ON_ENGINES] = work_before
            self.report.in_pytorch("The rest of this sampler", reason)
            run.has_overflowed = True
            if graph is not None:
                graph.close()
            output = executor(*spare[0], **spare[1])
        self.report.show_progress()
        return output

    def _begin(self, model: Any, device: torch.device) -> _Sampling:
        backend = self._backends.get(device) or next(iter(self._backends.values()))
        run = Run(compiler_for(backend, self._static, self._stops), self.report, self._stops)
        units, graph = _compiled(model.diffusion_model, run)
        if not units:
            self.report.in_pytorch(title_of(model.diffusion_model), "It has no repeated blocks.")
        if model.current_patcher is None:  # without a sampler, no cleanup will follow
            return run, units, None
        self._runs[model] = run, units, graph
        return self._runs[model]


def _compiled(network: torch.nn.Module, run: Run) -> _Compiled:
    is_unet = type(network) in (UNetModel, ControlNet) and run.compiler.backend.is_capturable
    units = [Unit(block, run) for block in dict.fromkeys(blocks_of(network))]
    return units, GraphedUNet(network, run) if is_unet else None


def _control_networks(model: Any, conds: Any) -> Iterator[torch.nn.Module]:
    """Those of the prompts, and those that newer models take as a patch."""
    if model.current_patcher is None:
        return
    patches = (getattr(each, "model", None) for each in model.current_patcher.model_patches_models())
    yield from (each for each in patches if isinstance(each, torch.nn.Module) and is_native(each))
    for control in controls_in(conds):
        if isinstance(network := getattr(control, "control_model", None), torch.nn.Module):
            yield network


def _with_own_residuals(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A UNet empties its lists of ControlNet residuals."""

    def own(given: Any) -> Any:
        is_control = type(given) is dict and given.keys() & {"input", "middle", "output"}
        return (
            {name: list(each) if type(each) is list else each for name, each in given.items()} if is_control else given
        )

    return list(map(own, args)), {name: own(each) for name, each in kwargs.items()}
