"""From a network and its weights to a checked plan."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..runtime.bundle.model import Manifest
from ..runtime.cache import DiskCache, key_of
from ..runtime.dtypes import dtype_name, scale_name
from ..runtime.engine import Backend, Plan
from ..runtime.packed import Packed
from ..runtime.placement import place
from ..runtime.program.cuda_graphs import free_pinned_memory
from ..runtime.program.runner import Runner
from ..runtime.progress import OnProgress, part_of
from ..runtime.splitter import Call
from .attention_flags import has_attention_flag
from .code_digest import code_digest
from .passes.kernel_choice import ATTENTION, MATMULS
from .passes.planning import Planner, gets_static_kernels, static_if_right
from .resources import reserved_vram, room_for_check
from .spec import GraphSpec
from .validate import Verdict, expectations, validate

REFIT, FIXED = "refit", "fixed"


@dataclass(frozen=True)
class Built:
    plan: Plan
    bound: dict[str, torch.Tensor]  # the weights that the plan takes as inputs
    outside: dict[str, torch.Tensor]  # those that the graph does not read, such as a text adapter's
    facts: dict[str, Any]  # the manifest's fields that the build decides

    def manifest(
        self, identity: str, weights: dict[str, Any], model: dict[str, Any], source: dict[str, Any]
    ) -> Manifest:
        return Manifest(identity=identity, weights=weights, model=model, source=source, **self.facts)


def planning_key(backend: Backend) -> str:
    """Changes with whatever turns the same graph into another plan."""
    settings = ATTENTION.setting, MATMULS.setting, has_attention_flag()
    return key_of(backend.built_with, settings, code_digest([__name__, type(backend).__module__]))


def build_checked(
    spec: GraphSpec,
    weights: Mapping[str, torch.Tensor],
    weight_mode: str,
    backend: Backend,
    device: torch.device,
    cache: DiskCache,
    on_progress: OnProgress,
    packed: Mapping[str, Packed],
    in_comfyui: Callable[[Call], torch.Tensor] | None = None,
) -> Built:
    """`device` is where PyTorch computes the results that the engine must match.

    With `in_comfyui`, the error that is reported is against that.
    """
    static = gets_static_kernels(spec, backend)
    # First, so that PyTorch's memory is free again before the engine needs any.
    expected = expectations(spec, weights, device, part_of(on_progress, 0, 0.05), packed, static)
    if in_comfyui is not None:
        expected = [replace(case, comfyuis=in_comfyui(case.call)) for case in expected]
    planner = Planner(spec, backend, cache, part_of(on_progress, 0.05, 0.4))
    read = planner.program.inputs.keys()
    bound: dict[str, torch.Tensor] = {}
    for name in (name for name in weights if name in read and name not in planner.constants):
        matrix = packed.get(name)
        bound |= {name: matrix.values, scale_name(name): matrix.scale} if matrix else {name: weights[name]}
    if device.type == "cuda":
        torch.cuda.empty_cache()

    def check(plan: Plan) -> Verdict:
        try:
            with contextlib.closing(Runner.load(backend, plan, spec.key)) as runner:
                on_progress(0.9)
                runner.reserved_bytes = reserved_vram()
                runner.bind(_within_reach(bound, backend.device))
                return validate(spec, runner, expected, weights)
        finally:
            free_pinned_memory()

    build = functools.partial(planner.build, weights, weight_mode == REFIT, part_of(on_progress, 0.4, 0.85))
    plan, verdict = static_if_right(build, check, static)
    on_progress(1.0)
    facts = {
        "architecture": spec.architecture.name,
        "control": spec.architecture.control,
        "dtype": dtype_name(spec.dtype),
        "weight_mode": weight_mode,
        "profile": spec.profile,
        "built_with": backend.built_with,
        "graph": {"key": spec.key},
        "error": verdict.error,
        "working_bytes": verdict.working_bytes,
    }
    return Built(plan, bound, {name: weights[name] for name in weights if name not in read}, facts)


def _within_reach(weights: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    there = {name: weight.contiguous() for name, weight in weights.items() if weight.device == device}
    elsewhere = {name: weight for name, weight in weights.items() if name not in there}
    return there | place(elsewhere, device, room_for_check(sum(each.nbytes for each in elsewhere.values()), device))
