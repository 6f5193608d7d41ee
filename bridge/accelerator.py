"""What AnvilAccelerate does: at each call, the engine if it gives PyTorch's result, and otherwise PyTorch."""

import logging
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..arch import architecture_of
from ..export.fp8 import require_transformer
from ..runtime.engine import Backend
from ..runtime.errors import AnvilError, BackendError, ShortageError, UnsupportedError
from ..runtime.splitter import Call
from . import obstacles
from .engine_patcher import EnginePatcher
from .feedback import Status, announce, current_node, log
from .fp8_accelerator import Fp8Accelerator
from .live_engines import ANY, EXACT, unload_live_engines
from .live_network import LiveNetwork
from .obstacles import OUR_KEY
from .seam import Seam
from .settings import FP8_PRECISION, backend_for, engine_dtype

PYTORCH, ERROR = "pytorch", "error"
_APPLY_MODEL_ARGUMENTS = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")


def accelerate(
    patcher: Any, backend: str = "auto", on_unsupported: str = PYTORCH, shapes: str = ANY, precision: str = "auto"
) -> Any:
    if on_unsupported not in (PYTORCH, ERROR) or shapes not in (ANY, EXACT):
        raise AnvilError(
            f"on_unsupported is '{on_unsupported}' and shapes is '{shapes}'. "
            f"Choose {PYTORCH} or {ERROR}, and {ANY} or {EXACT}."
        )
    if isinstance(patcher, EnginePatcher):
        announce("This MODEL is an engine already, so it passes through unchanged.")
        return patcher
    opened = _backend_beside_weights(patcher, backend)
    engine_dtype(torch.float16, precision, opened)  # so that a wrong precision stops this node, not the sampler
    clone = patcher.clone()
    for table in (*clone.wrappers.values(), *clone.callbacks.values()):
        table.pop(OUR_KEY, None)  # an earlier Accelerate node's
    if precision == FP8_PRECISION:
        require_transformer(architecture_of(patcher.model, patcher.get_model_object("diffusion_model")))
        in_fp8 = Fp8Accelerator(opened, on_unsupported == ERROR, shapes, current_node())
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, OUR_KEY, in_fp8.sample)
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, OUR_KEY, in_fp8.apply_model)
        clone.set_attachments(OUR_KEY, in_fp8)
        return clone
    accelerator = Accelerator(opened, on_unsupported, shapes, precision, current_node())
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, OUR_KEY, accelerator.apply_model)
    clone.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, OUR_KEY, accelerator.start_run)
    clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, OUR_KEY, accelerator.end_run)
    clone.add_callback_with_key(CallbacksMP.ON_DETACH, OUR_KEY, accelerator.on_detach)
    clone.set_attachments(OUR_KEY, accelerator)
    return clone


def _backend_beside_weights(patcher: Any, name: str) -> Backend:
    backend = backend_for(patcher, name)
    if backend.device != patcher.load_device:
        raise BackendError(
            f"{backend.built_with} cannot read the model's weights on '{patcher.load_device}'. "
            "Set `backend` to auto, or install onnxruntime-gpu."
        )
    return backend


class Accelerator:
    def __init__(self, backend: Backend, on_unsupported: str, shapes: str, precision: str, node: str | None) -> None:
        self._backend, self._on_unsupported, self._shapes, self._precision = backend, on_unsupported, shapes, precision
        self._status = Status(node)
        self._live: LiveNetwork | None = None
        self._expects_control = False
        self.engine_calls = self.pytorch_calls = 0  # in the latest run
        self.reasons: list[str] = []

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """Some packs copy a sampler's options, which hold this one's methods."""
        return self

    def start_run(self, executor: Any, patcher: Any, noise_shape: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
        self.engine_calls = self.pytorch_calls = 0
        self.reasons = []
        self._status.show("Getting ready.")
        if patcher.load_device != self._backend.device:  # a later node chose another GPU
            self._backend = _backend_beside_weights(patcher, self._backend.built_with.backend)
        # Known ahead, so that a ControlNet that starts late does not cause a second build.
        self._expects_control = any(cond.get("control") is not None for group in conds.values() for cond in group)
        return executor(patcher, noise_shape, conds, *args, **kwargs)

    def end_run(self, patcher: Any) -> None:
        self._reset_network()
        self._expects_control = False
        text = f"{self.engine_calls} calls ran on {self._backend.built_with}, and {self.pytorch_calls} in PyTorch."
        log(text)
        self._status.show(" ".join([text, *self.reasons]))

    def on_detach(self, patcher: Any, unpatch_all: bool) -> None:
        # Without unpatch_all this is any clone being collected, which can happen in the middle of a call.
        if unpatch_all:
            self._reset_network()
            unload_live_engines()

    def _reset_network(self) -> None:
        if self._live is not None:
            self._live.end_run()

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        given = {**dict(zip(_APPLY_MODEL_ARGUMENTS, args, strict=False)), **kwargs}  # an earlier wrapper may name them
        try:
            live = self._checked_network(model, given.get("transformer_options", {}))
            seam = Seam(live.network, lambda network, call: self._run(model, live, call))
        except UnsupportedError as error:
            self._hand_to_pytorch(str(error), model, given["x"])
            return executor(*args, **kwargs)
        seam.install()
        try:
            return executor(*args, **kwargs)
        finally:
            seam.remove()
            if model.current_patcher is None:  # no sampler, so no cleanup will follow
                self._reset_network()

    def _checked_network(self, model: Any, options: dict[str, Any]) -> LiveNetwork:
        if model.current_patcher is not None:
            obstacles.refuse(obstacles.in_patcher(model.current_patcher))
        dtype = engine_dtype(model.get_dtype_inference(), self._precision, self._backend)
        live = self._live
        if live is None or (live.network, live.dtype, live.backend) != (model.diffusion_model, dtype, self._backend):
            self._reset_network()
            try:
                live = self._live = LiveNetwork(model, dtype, self._backend, self._shapes, self._status.announce)
            except UnsupportedError:
                # One such as TorchCompileModel's has swapped the network, and is the better thing to name.
                obstacles.refuse(obstacles.in_wrappers(options.get("wrappers", {})))
                raise
        obstacles.refuse(obstacles.in_options(options, live.architecture))
        obstacles.refuse(live.watch.changes_before_launch(live.network))
        return live

    def _run(self, model: Any, live: LiveNetwork, call: Call) -> torch.Tensor | None:
        try:
            obstacles.refuse(obstacles.in_arguments(call, live.architecture))
            output = live.run(model, call, self._expects_control)
        except UnsupportedError as error:
            self._hand_to_pytorch(str(error), model, call["x"])
            return None
        except Exception as error:
            if not (isinstance(error, ShortageError) or comfy.model_management.is_oom(error)):
                raise
            live.release()
            self._hand_to_pytorch(
                "There is too little VRAM for the engine beside all of the weights.", model, call["x"]
            )
            return None
        self.engine_calls += 1
        for notice in live.notices:
            self._warn_once(notice)
        self._show_route()
        return output

    def _hand_to_pytorch(self, reason: str, model: Any, x: Any) -> None:
        if self._on_unsupported == ERROR:
            self.reasons.append(f"Stopped. {reason}")
            raise UnsupportedError(f"{reason} Set `on_unsupported` to {PYTORCH} to run such calls in PyTorch.")
        self.pytorch_calls += 1
        if self._live is not None:
            self._live.make_way()
            # The weights stay bound for the engine's next call, unless PyTorch needs the room.
            needed = model.memory_required(x.shape) if isinstance(x, torch.Tensor) else 0
            if comfy.model_management.get_free_memory(self._backend.device) < needed:
                self._live.release()
        self._warn_once(reason, "Running in PyTorch where needed. ")
        self._show_route()

    def _warn_once(self, reason: str, lead: str = "") -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
            log(lead + reason, logging.WARNING)

    def _show_route(self) -> None:
        """For the run so far, as calls on the engine and in PyTorch may alternate at every step."""
        engine = f"on the engine, with {self._backend.built_with}"
        if not self.pytorch_calls:
            route = engine
        else:
            route = f"{engine}, and in PyTorch where needed" if self.engine_calls else "in PyTorch"
        self._status.show(" ".join([f"Running {route}.", *self.reasons]))
