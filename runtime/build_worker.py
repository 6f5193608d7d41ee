"""What a process that `build_apart` has started does."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch

from .build_apart import ALL_STEPS, CONSTANTS, GRAPH, PLAN, STEPS
from .cache import DiskCache
from .engine import ShapeRange
from .progress import part_of
from .trt_backend import TensorRTBackend
from .trt_library import load_library

_POLL_SECONDS = 0.5


def work(job: Mapping[str, Any], folder: Path) -> None:
    threading.Thread(target=_end_with, args=(job["parent"],), daemon=True).start()
    device, (cache_folder, cache_bytes) = torch.device(job["device"]), job["cache"]
    backend = TensorRTBackend(load_library(job["flavour"]), device, DiskCache(Path(cache_folder), cache_bytes))
    shapes = {name: ShapeRange(*map(tuple, ends)) for name, ends in job["shapes"].items()}
    tuned = [{name: tuple(shape) for name, shape in point.items()} for point in job["tuned"]]
    with (folder / STEPS).open("ab", buffering=0) as steps:

        def report(fraction: float) -> None:
            steps.write(bytes(max(int(fraction * ALL_STEPS) - steps.tell(), 0)))

        graph, constants = (folder / GRAPH).read_bytes(), safetensors.torch.load_file(folder / CONSTANTS)
        plan = backend.build(graph, shapes, constants, job["refittable"], part_of(report, 0, 0.5), tuned)
    if device.type == "cuda":
        with contextlib.closing(backend.load(plan, job["graph_key"])) as engine:
            engine.compile_kernels()
    (folder / PLAN).write_bytes(plan["engine"].numpy().data)


def _end_with(parent_id: int) -> None:
    """A ComfyUI that is killed cannot stop this process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)
