"""Builds plans and compiles their kernels in a process each, as TensorRT-RTX does one such job at a time in one."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import psutil
import safetensors.torch
import torch

from .cache import DiskCache
from .engine import PieceJob, Plan
from .files import workshop_in
from .free_ram import free_ram
from .progress import OnProgress

logger = logging.getLogger(__name__)

# The files in a process's folder.
JOB, GRAPH, CONSTANTS, PLAN, STEPS = "job.json", "graph.onnx", "constants.safetensors", "plan", "steps"
ALL_STEPS = 100  # it adds a byte for each
_PROCESS_RAM, _PROCESS_VRAM = 3 * 10**9, 10**9
_COPIES_IN_RAM = 3  # of a piece's constants: the file, the builder's and the plan
_POLL_SECONDS = 0.1
# Only this folder is imported, and not the pack, which needs ComfyUI.
_START = f"""
import importlib, json, pathlib, sys, types
folder = pathlib.Path(sys.argv[1])
job = json.loads((folder / {JOB!r}).read_bytes())
sys.path[:] = job["path"]
sys.modules["anvil_runtime"] = types.ModuleType("anvil_runtime")
sys.modules["anvil_runtime"].__path__ = [job["package"]]
importlib.import_module("anvil_runtime.build_worker").work(job, folder)
"""


def built_apart(
    pieces: Sequence[PieceJob], flavour: str, device: torch.device, cache: DiskCache, on_progress: OnProgress
) -> list[Plan] | None:
    """As many at a time as fit. None if two do not, or if one fails. A build here then works, or says why not."""
    constant_bytes = max(sum(weight.nbytes for weight in piece.constants.values()) for piece in pieces)
    at_once = processes_that_fit(device, constant_bytes)
    if at_once < min(len(pieces), 2):
        logger.info("TensorRT Anvil builds the pieces one after another, for lack of cores, RAM or VRAM.")
        return None
    common = _common_settings(flavour, device, cache)
    try:
        with contextlib.ExitStack() as running:
            processes: dict[Path, subprocess.Popen[bytes]] = {}
            while (done := sum(map(_has_succeeded, processes.values(), processes))) < len(pieces):
                due = pieces[len(processes) : done + at_once]
                processes.update(running.enter_context(_started(piece, common, cache.folder)) for piece in due)
                on_progress(sum((folder / STEPS).stat().st_size for folder in processes) / ALL_STEPS / len(pieces))
                time.sleep(_POLL_SECONDS)
            plans = [numpy.fromfile(folder / PLAN, numpy.uint8) for folder in processes]
    except (OSError, safetensors.SafetensorError) as error:
        logger.warning("TensorRT Anvil builds the pieces one after another, as it could not side by side: %s", error)
        return None
    return [{"engine": torch.from_numpy(plan)} for plan in plans]


def processes_that_fit(device: torch.device, constant_bytes: int) -> int:
    ram = _PROCESS_RAM + _COPIES_IN_RAM * constant_bytes
    fitting = [psutil.cpu_count() or 1, free_ram() // ram]
    if device.type == "cuda":
        fitting.append(torch.cuda.mem_get_info(device)[0] // (_PROCESS_VRAM + constant_bytes))
    return int(min(fitting))


def _common_settings(flavour: str, device: torch.device, cache: DiskCache) -> dict[str, Any]:
    return {
        "path": list(map(str, sys.path)),
        "package": str(Path(__file__).parent),
        "parent": os.getpid(),
        "flavour": flavour,
        "device": str(device),
        "cache": [str(cache.folder), cache.max_bytes],
    }


@contextlib.contextmanager
def _started(
    piece: PieceJob, common: Mapping[str, Any], within: Path
) -> Iterator[tuple[Path, subprocess.Popen[bytes]]]:
    with workshop_in(within) as folder:
        job = {**common, "shapes": piece.shapes, "tuned": piece.tuned, "graph_key": piece.graph_key}
        (folder / JOB).write_text(json.dumps({**job, "refittable": list(piece.refittable)}), encoding="utf-8")
        _write_constants(piece.constants, folder / CONSTANTS)
        (folder / GRAPH).write_bytes(piece.graph)
        (folder / STEPS).touch()
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-I", "-c", _START, str(folder)]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield folder, process
        finally:
            process.kill()
            process.wait()


def _write_constants(constants: Mapping[str, torch.Tensor], file: Path) -> None:
    """As copies, because safetensors refuses tensors that share memory."""
    safetensors.torch.save_file(
        {name: each.to("cpu", copy=True).contiguous() for name, each in constants.items()}, file
    )


def _has_succeeded(process: subprocess.Popen[bytes], folder: Path) -> bool:
    if code := process.poll():
        said = (folder / "log").read_text(encoding="utf-8", errors="replace").strip()
        raise ChildProcessError(f"a process ended with code {code}. {said[-600:]}")
    return code == 0
