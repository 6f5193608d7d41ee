"""What a process that `build_apart` has started does."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .build_apart import ALL_STEPS, GRAPH, PLAN, STEPS
from .cache import DiskCache
from .engine import ShapeRange
from .progress import part_of
from .trt_backend import TensorRTBackend
from .trt_library import load_library


def work(job: Mapping[str, Any], folder: Path) -> None:
    device, (cache_folder, cache_bytes) = torch.device(job["device"]), job["cache"]
    backend = TensorRTBackend(load_library(job["flavour"]), device, DiskCache(Path(cache_folder), cache_bytes))
    shapes = {name: ShapeRange(*map(tuple, ends)) for name, ends in job["shapes"].items()}
    tuned = [{name: tuple(shape) for name, shape in point.items()} for point in job["tuned"]]
    with (folder / STEPS).open("ab", buffering=0) as steps:

        def report(fraction: float) -> None:
            steps.write(bytes(max(int(fraction * ALL_STEPS) - steps.tell(), 0)))

        plan = backend.build((folder / GRAPH).read_bytes(), shapes, {}, (), part_of(report, 0, 0.5), tuned)
    if device.type == "cuda":
        with contextlib.closing(backend.load(plan, job["graph_key"])) as engine:
            engine.compile_kernels()
    (folder / PLAN).write_bytes(plan["engine"].numpy().data)
