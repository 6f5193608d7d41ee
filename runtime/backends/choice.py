"""Chooses a backend by name, or says how to install one."""

import functools
import logging

import torch

from ..cache import DiskCache
from ..engine import Backend
from ..errors import BackendError
from .installing import Python
from .native_libraries import conflict_notice
from .ort import ONNXRUNTIME, OnnxRuntimeBackend
from .trt_backend import TensorRTBackend
from .trt_library import CLASSIC, HOPPER, RTX, TURING, load_library

logger = logging.getLogger(__name__)

AUTO = "auto"
BACKEND_NAMES = (AUTO, CLASSIC, RTX, ONNXRUNTIME)


def require_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise BackendError(f"There is no backend '{name}'. Choose one of: {', '.join(BACKEND_NAMES)}.")


def open_backend(name: str, device: torch.device, cache: DiskCache, builds: bool = False) -> Backend:
    require_backend_name(name)
    on_nvidia = device.type == "cuda" and torch.version.cuda is not None
    if name == ONNXRUNTIME or (name == AUTO and device.type == "cpu"):
        try:
            return OnnxRuntimeBackend(device)
        except BackendError as error:
            raise BackendError(f"{error} Install it with:\n{install_command(ONNXRUNTIME)}") from error
    if not on_nvidia:
        raise BackendError(
            f"Backend '{name}' needs an NVIDIA GPU, but the model runs on '{device}'. "
            f"Start ComfyUI on an NVIDIA GPU, or export with backend '{ONNXRUNTIME}'."
        )
    capability = torch.cuda.get_device_capability(device)
    flavours, reasons = flavours_for(capability) if name == AUTO else (name,), []
    for flavour in flavours:
        try:
            backend = TensorRTBackend(load_library(flavour), device, cache)
        except BackendError as error:
            reasons.append(f"{error} {conflict_notice(flavour)}".strip())
        else:
            if builds:
                _require_builder(backend)
            _warn_of_conflict(flavour)
            return backend
    commands = "\nor\n".join(install_command(flavour, capability) for flavour in flavours)
    raise BackendError(
        f"No usable TensorRT for the {torch.cuda.get_device_name(device)}. {' '.join(reasons)} "
        f"Install one, then restart ComfyUI:\n{commands}"
    )


def _require_builder(backend: TensorRTBackend) -> None:
    try:
        backend.library.require_builder()
    except BackendError as error:
        command = install_command(backend.library.flavour, backend.capability)
        raise BackendError(f"{error} Upgrade it, then restart ComfyUI:\n{command}") from error


def flavours_for(capability: tuple[int, int] | None) -> tuple[str, ...]:
    """In the order in which `auto` tries them. On an RTX 20 series card, only classic TensorRT computes in fp32."""
    return (CLASSIC, RTX) if capability == TURING else (RTX, CLASSIC)


def install_command(name: str, capability: tuple[int, int] | None = None, version: str = "") -> str:
    """For the newest release that serves the GPU, unless `version` names one."""
    python = Python.running()
    if name == ONNXRUNTIME:
        return python.install("onnxruntime>=1.23")
    if name == CLASSIC:
        return python.install_from_source("tensorrt-cu12" + (f"=={version}" if version else ">=10.15"))
    wanted = f"=={version}" if version else "==1.6.*" if capability == HOPPER else ">=1.6"
    # These work beside any PyTorch, and refit on drivers that are too old for the CUDA 13 build.
    return python.install(*(f"tensorrt-rtx-cu12-{part}{wanted}" for part in ("libs", "bindings")))


@functools.cache
def _warn_of_conflict(flavour: str) -> None:
    if notice := conflict_notice(flavour):
        logger.warning("TensorRT Anvil: %s", notice)
