"""Refuses an export that cannot fit before the long work starts, and explains memory that runs out later."""

import contextlib
import os
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import psutil
import torch
from comfy.cli_args import args

from ..runtime.errors import ShortageError
from ..runtime.files import remove_abandoned, try_writing
from ..runtime.wording import size_text

_GB = 10**9
# Lower bounds, so that nothing that could fit is refused: the exporter's RAM, and the kernels' and activations' VRAM.
_TRACE_RAM, _WORKING_VRAM = _GB, _GB // 4
_PLAN_DISK = 10**5  # without weights


class Needs(NamedTuple):
    ram: int
    vram: int
    disk: int


def needs_of_build(plan_bytes: int, bound_bytes: int, kept_bytes: int = 0) -> Needs:
    """`bound_bytes` are weights that the engine reads in place."""
    # The builder holds its own copy of the plan's weights while it writes the plan.
    weights = plan_bytes + bound_bytes
    return Needs(_TRACE_RAM + 2 * plan_bytes, weights + _WORKING_VRAM, weights + kept_bytes + _PLAN_DISK)


def with_streaming(needs: Needs, bound_bytes: int, device: torch.device) -> Needs:
    """Bound weights that do not fit in VRAM need RAM instead."""
    streamed = max(bound_bytes - room_for_check(bound_bytes, device), 0)
    return needs._replace(ram=needs.ram + streamed, vram=needs.vram - streamed)


def room_for_check(bound_bytes: int, device: torch.device) -> int:
    """The VRAM for a new engine's bound weights. Its scratch is not known yet, so if they do not fit, it gets half."""
    if device.type != "cuda":
        return bound_bytes
    free = int(comfy.model_management.get_free_memory(device))
    return bound_bytes if bound_bytes + comfy.model_management.minimum_inference_memory() <= free else free // 2


def require_room(needs: Needs, device: torch.device, folder: Path, name: str = "") -> None:
    """`name` is that of the file to be written, if it is known."""
    remove_abandoned(folder)
    if needs.disk:
        _require_writable(folder / (name or "engine"))
    existing = next(filter(os.path.exists, (folder, *folder.absolute().parents)), None)
    disk = shutil.disk_usage(existing).free if existing else 0
    resources = [("RAM", needs.ram, ram_with_swap()), (f"disk space in {folder}", needs.disk, disk)]
    if device.type == "cuda":
        resources.append(("VRAM", needs.vram, comfy.model_management.get_free_memory(device)))
    short = [
        f"{size_text(needed)} of {what} ({size_text(free)} free)" for what, needed, free in resources if needed > free
    ]
    if short:
        raise ShortageError(
            f"This engine needs at least {' and '.join(short)}, so nothing was built. Free some and try again."
        )


@contextlib.contextmanager
def within_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        in_ram = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if isinstance(error, ShortageError) or not (in_ram or comfy.model_management.is_oom(error)):
            raise
        # The frames hold the tensors that filled it, for as long as anyone keeps the error.
        traceback.clear_frames(error.__traceback__)
        comfy.model_management.soft_empty_cache()
        memory = "RAM" if in_ram else "VRAM"
        raise ShortageError(
            f"{memory} ran out while {doing}. Close other programs that use it, or {advice}."
        ) from error


def _require_writable(path: Path) -> None:
    try:
        try_writing(path)
    except OSError as error:
        raise ShortageError(
            f"Cannot write {path} ({len(str(path))} characters): {error.strerror or error}. Nothing was built. "
            "Make the folder writable and free some space, or choose another or shorter path: "
            "filename_prefix for an export, ANVIL_CACHE_DIR for the cache."
        ) from error


def ram_with_swap() -> int:
    """Swap makes a build slow, but lets it finish."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(RuntimeError):  # Windows, with its performance counters turned off
        free += psutil.swap_memory().free
    return free


def reserved_vram() -> float:
    """What the user's flags keep free. Dynamic VRAM evicts rather than touch it."""
    return float(max(args.reserve_vram or 0, getattr(args, "vram_headroom", 0)) * 2**30)
