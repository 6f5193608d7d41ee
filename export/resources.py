"""Refuses an export that cannot fit, before the long work starts."""

import shutil
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import psutil
import torch

from ..runtime.errors import ShortageError

_GB = 10**9
# Lower bounds, so that nothing that could fit is refused: the exporter's RAM, and the kernels' and activations' VRAM.
_TRACE_RAM, _WORKING_VRAM = _GB, _GB // 4


class Needs(NamedTuple):
    ram: int
    vram: int
    disk: int


def needs_of_build(plan_bytes: int, bound_bytes: int, kept_bytes: int = 0) -> Needs:
    """`bound_bytes` are weights that the engine reads in place and that are not on the GPU yet."""
    # The builder holds its own copy of the plan's weights while it writes the plan.
    weights = plan_bytes + bound_bytes
    return Needs(_TRACE_RAM + 2 * plan_bytes, weights + _WORKING_VRAM, weights + kept_bytes)


def require_room(needs: Needs, device: torch.device, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    # Swap makes a build slow, but lets it finish.
    ram = psutil.virtual_memory().available + _free_swap()
    resources = [("RAM", needs.ram, ram), (f"disk space in {folder}", needs.disk, shutil.disk_usage(existing).free)]
    if device.type == "cuda":
        resources.append(("VRAM", needs.vram, comfy.model_management.get_free_memory(device)))
    short = [
        f"{needed / _GB:.1f} GB of {name} ({free / _GB:.1f} GB free)"
        for name, needed, free in resources
        if needed > free
    ]
    if short:
        raise ShortageError(
            f"This engine needs at least {' and '.join(short)}, so nothing was built. Free some and try again."
        )


def _free_swap() -> int:
    try:
        return int(psutil.swap_memory().free)
    except RuntimeError:  # Windows, with its performance counters turned off
        return 0
