"""The hardware and versions that a measurement belongs to."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from .comfyui import comfyui_version

_BACKEND_PACKAGE = re.compile(r"(tensorrt([-_]rtx)?([-_]cu\d+)?|onnxruntime([-_]gpu)?)")


def driver_version() -> str | None:
    """Asked of nvidia-smi, which answers even when PyTorch cannot use the driver."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return lines[0] if lines else None


def describe_machine(comfyui: Path, cpu: bool) -> dict[str, Any]:
    import torch

    facts = {"gpu": None, "cpu": f"{_processor()}, {os.cpu_count()} threads", "system": platform.system()}
    if not cpu:
        gpu = torch.cuda.get_device_properties(0)
        # Tells two cards of one kind apart, and can be published.
        card = hashlib.sha256(str(gpu.uuid).encode()).hexdigest()[:6]
        facts.update(gpu=gpu.name, card=card, driver=driver_version())
    versions = {"Python": platform.python_version(), "PyTorch": torch.__version__, "ComfyUI": comfyui_version(comfyui)}
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    backends = sorted(name for name in installed if _BACKEND_PACKAGE.fullmatch(name or ""))
    return {**facts, "versions": {**versions, **{name: installed[name] for name in backends}}}


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
