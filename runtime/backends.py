"""Chooses a backend by name, or says how to install one."""

import functools
import logging

import torch

from .cache import DiskCache
from .engine import Backend
from .errors import BackendError
from .installing import Python
from .native_libraries import conflict_notice
from .ort_backend import ONNXRUNTIME, OnnxRuntimeBackend
from .trt_backend import TensorRTBackend
from .trt_library import CLASSIC, RTX, load_library

logger = logging.getLogger(__name__)

AUTO = "auto"
BACKEND_NAMES = (AUTO, CLASSIC, RTX, ONNXRUNTIME)


def require_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise BackendError(f"There is no backend '{name}'. Choose one of: {', '.join(BACKEND_NAMES)}.")


def open_backend(name: str, device: torch.device, cache: DiskCache) -> Backend:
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
    flavours = (RTX, CLASSIC) if name == AUTO else (name,)
    reasons = []
    for flavour in flavours:
        try:
            backend = TensorRTBackend(load_library(flavour), device, cache)
        except BackendError as error:
            reasons.append(f"{error} {conflict_notice(flavour)}".strip())
        else:
            _warn_of_conflict(flavour)
            return backend
    capability = torch.cuda.get_device_capability(device)
    commands = "\nor\n".join(install_command(flavour, capability) for flavour in flavours)
    raise BackendError(
        f"No usable TensorRT for the {torch.cuda.get_device_name(device)}. {' '.join(reasons)} "
        f"Install one, then restart ComfyUI:\n{commands}"
    )


def install_command(name: str, capability: tuple[int, int] | None = None) -> str:
    python, cuda = Python.running(), (torch.version.cuda or "12").split(".")[0]
    if name == ONNXRUNTIME:
        return python.install("onnxruntime>=1.23")
    if name == CLASSIC:
        return python.install_from_source(f"tensorrt-cu{cuda}>=10.15")
    return python.install_from_source(f"tensorrt-rtx-cu{cuda}" + ("==1.4.*" if capability == (9, 0) else ">=1.4"))


@functools.cache
def _warn_of_conflict(flavour: str) -> None:
    if notice := conflict_notice(flavour):
        logger.warning("TensorRT Anvil: %s", notice)
