"""Chooses a backend by name, or says how to install one."""

import sys

import torch

from .cache import DiskCache
from .engine import Backend
from .errors import BackendError
from .ort_backend import ONNXRUNTIME, OnnxRuntimeBackend
from .trt_backend import TensorRTBackend
from .trt_library import CLASSIC, RTX, load_library

AUTO = "auto"
BACKEND_NAMES = (AUTO, CLASSIC, RTX, ONNXRUNTIME)


def open_backend(name: str, device: torch.device, cache: DiskCache) -> Backend:
    if name not in BACKEND_NAMES:
        raise BackendError(f"There is no backend '{name}'. Choose one of: {', '.join(BACKEND_NAMES)}.")
    on_nvidia = device.type == "cuda" and torch.version.cuda is not None
    if name == ONNXRUNTIME or (name == AUTO and device.type == "cpu"):
        try:
            return OnnxRuntimeBackend(device)
        except BackendError as error:
            raise BackendError(f"{error} Install it with:\n{_pip('onnxruntime')}") from error
    if not on_nvidia:
        raise BackendError(
            f"Backend '{name}' needs an NVIDIA GPU, but the model runs on '{device}'. "
            f"Start ComfyUI on an NVIDIA GPU, or export with backend '{ONNXRUNTIME}'."
        )
    flavours = (RTX, CLASSIC) if name == AUTO else (name,)
    reasons = []
    for flavour in flavours:
        try:
            return TensorRTBackend(load_library(flavour), device, cache)
        except BackendError as error:
            reasons.append(str(error))
    capability = torch.cuda.get_device_capability(device)
    commands = "\nor\n".join(install_command(flavour, capability) for flavour in flavours)
    raise BackendError(
        f"No usable TensorRT for the {torch.cuda.get_device_name(device)}. {' '.join(reasons)} "
        f"Install one, then restart ComfyUI:\n{commands}"
    )


def install_command(flavour: str, capability: tuple[int, int]) -> str:
    cuda = (torch.version.cuda or "12").split(".")[0]
    if flavour == CLASSIC:
        return _pip(f"tensorrt-cu{cuda}>=10.15")
    return _pip(f"tensorrt-rtx-cu{cuda}" + ("==1.4.*" if capability == (9, 0) else ">=1.4"))


def _pip(requirement: str) -> str:
    return f'"{sys.executable}" -m pip install --upgrade "{requirement}"'
