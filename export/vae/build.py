"""Builds one direction's engines, checks them and writes their file."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import comfy.model_management
import torch

from ...arch import vae as families
from ...runtime.backends.ort import ONNXRUNTIME
from ...runtime.bundle.vae import VaeFile, VaeManifest, write_vae_file
from ...runtime.cache import key_of
from ...runtime.dtypes import dtype_name
from ...runtime.engine import Backend, Plan
from ...runtime.progress import OnProgress, part_of
from ...runtime.vae.layout import CELL, ONE_PASS, STEP, VaeLayout
from ...runtime.vae.runner import VaeRunner
from ..code_digest import code_digest
from ..passes.planning import static_if_right
from ..resources import needs_of_build, require_room, within_memory
from .source import SMALLER_ENGINE, VaeSource
from .validate import Case, cases_for, validate

_FRAMES_AS_LARGE_AS_A_STEP = 13  # a one-pass plan's scratch grows with its length


@dataclass(frozen=True)
class VaeBuild:
    source: VaeSource
    layout: VaeLayout
    backend: Backend
    # The heights and widths of smaller tiles that get kernels of their own. Engines with and without are equal.
    edge_tiles: Sequence[tuple[int, int]] = ()
    main_tile: tuple[int, int] | None = None  # to tune for and check at, where the layout's whole square is too large

    @property
    def dtype(self) -> torch.dtype:
        """The one that ComfyUI chose, as some VAEs overflow in any other."""
        return self.backend.compute_dtype(self.source.vae.vae_dtype)

    @property
    def identity(self) -> str:
        weights = self.source.digest(self.layout.direction, self.dtype)
        code = code_digest([__name__, type(self.backend).__module__])
        return key_of(repr(self.layout), weights, self.dtype, self.backend.built_with, code)

    @property
    def tuned_tile(self) -> tuple[int, int]:
        return self.main_tile or (self.layout.sides[1], self.layout.sides[1])

    def plans(self, on_progress: OnProgress, static: bool = True) -> dict[str, Plan]:
        layout, weights = self.layout, self.source.weights()
        plans = {}
        for index, engine in enumerate(layout.engines):
            graph = families.write_graph(self.source.family, layout, engine, weights, self.dtype, self.backend)
            shapes = graph.shape_ranges([side // layout.pixels_per_input for side in layout.sides])
            progress = part_of(on_progress, index / len(layout.engines), (index + 1) / len(layout.engines))
            sizes = [self.tuned_tile, *(self.edge_tiles if engine == STEP else ())] if static else []
            tuned = [graph.shapes_at(*(side // layout.pixels_per_input for side in size)) for size in sizes]
            plans[engine] = self.backend.build(graph.serialized(), shapes, graph.constants, (), progress, tuned)
        return plans

    @within_memory("building the VAE's engine", SMALLER_ENGINE)
    def write(self, path: Path, on_progress: OnProgress) -> VaeFile:
        source, layout, backend = self.source, self.layout, self.backend
        weights = families.weights_for(source.family, layout.direction, source.vae.get_sd())
        plan_bytes = sum(weight.numel() for weight in weights.values()) * self.dtype.itemsize
        working = working_bytes(source, layout, math.prod(self.tuned_tile))
        comfy.model_management.free_memory(working + plan_bytes * len(layout.engines), backend.device)
        require_room(needs_of_build(plan_bytes, bound_bytes=0), backend.device, path.parent, path.name)
        (height, width), static = self.tuned_tile, backend.has_static_kernels and layout.mode != ONE_PASS
        sizes = [(height, width)] if backend.built_with.backend != ONNXRUNTIME or layout.mode == ONE_PASS else []
        if static:  # the first of these runs on the dynamic-shape kernels
            sizes += [(height - CELL, width) if height >= width else (height, width - CELL), *self.edge_tiles]
        cases = cases_for(source, layout, self.dtype, sizes, part_of(on_progress, 0, 0.1))
        comfy.model_management.soft_empty_cache()
        build = functools.partial(self.plans, part_of(on_progress, 0.1, 0.85))
        plans, error = static_if_right(build, functools.partial(self._worst_error, cases, on_progress), static)
        on_progress(1.0)
        digest = source.digest(layout.direction, self.dtype)
        manifest = VaeManifest(
            self.identity, source.family.name, layout, dtype_name(self.dtype), digest, backend.built_with, error
        )
        return write_vae_file(path, manifest, plans)

    def _worst_error(self, cases: list[Case], on_progress: OnProgress, plans: dict[str, Plan]) -> float:
        runner = VaeRunner(self.layout, plans, self.backend, self.identity, self.source.family.latent_scale)
        try:
            on_progress(0.9)
            advice = "It was not kept. Try another `backend` or version of TensorRT, or start ComfyUI with --fp32-vae."
            return validate(runner, cases, f"The new {self.layout.direction}", advice)
        finally:
            runner.close()


def working_bytes(source: VaeSource, layout: VaeLayout, pixels: int) -> int:
    values = source.family.values_per_pixel[layout.direction] * max(layout.frames / _FRAMES_AS_LARGE_AS_A_STEP, 1)
    return int(values * source.vae.vae_dtype.itemsize * pixels)
