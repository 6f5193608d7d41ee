"""From a network and its weights to a checked plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import torch

from ..arch.base import Architecture
from ..runtime.bundle import Manifest
from ..runtime.cache import DiskCache, key_of
from ..runtime.cut_engine import load_plan
from ..runtime.dtypes import FP8, dtype_name, scale_name
from ..runtime.engine import Backend, Plan
from ..runtime.placement import free_pinned_memory, place
from ..runtime.progress import OnProgress, part_of
from ..runtime.splitter import Call
from .code_digest import code_digest
from .cut_choice import cut_settings
from .fp8 import Packed
from .fp8_graph import with_fp8
from .graph import GraphSpec
from .planning import Recipe, build_plan, is_tuned
from .resources import room_for_check
from .tracing import obtain_graph
from .verify import Verdict, expectations, verify

REFIT, FIXED = "refit", "fixed"


@dataclass(frozen=True)
class Built:
    plan: Plan
    bound: dict[str, torch.Tensor]  # the weights that the engine takes as inputs
    outside: dict[str, torch.Tensor]  # those that the graph does not read, such as a text adapter's
    facts: dict[str, Any]  # the manifest's fields that the build decides

    def manifest(
        self, identity: str, weights: dict[str, Any], model: dict[str, Any], source: dict[str, Any]
    ) -> Manifest:
        return Manifest(identity=identity, weights=weights, model=model, source=source, **self.facts)


def planning_key(architecture: Architecture, backend: Backend) -> str:
    """Changes with whatever turns the same graph into another plan."""
    return key_of(backend.built_with, cut_settings(architecture), code_digest([__name__, type(backend).__module__]))


def input_weights(spec: GraphSpec, weight_mode: str, backend: Backend) -> set[str]:
    """Those that stay outside the plan. Only they can be streamed from RAM, so a large model's matrices always do."""
    device = backend.device
    is_large = device.type == "cuda" and spec.total_bytes > comfy.model_management.get_total_memory(device) / 2
    if weight_mode == FIXED and backend.takes_constant_matrices and not is_large:
        return set()
    return {name for name, weight in spec.weights.items() if weight.ndim == 2}


def build_checked(
    spec: GraphSpec,
    weights: Mapping[str, torch.Tensor],
    weight_mode: str,
    backend: Backend,
    device: torch.device,
    cache: DiskCache,
    on_progress: OnProgress,
    packed: Mapping[str, Packed] | None = None,
    in_comfyui: Callable[[Call], torch.Tensor] | None = None,
) -> Built:
    """`device` is where PyTorch computes the results that the engine must match. `packed` matrices go in as FP8.

    With `in_comfyui`, the error that is reported is against that.
    """
    # First, so that PyTorch's memory is free again before the engine needs any.
    expected = expectations(spec, weights, device, part_of(on_progress, 0, 0.05), packed, is_tuned(spec, backend))
    if in_comfyui is not None:
        expected = [replace(case, comfyuis=in_comfyui(case.call)) for case in expected]
    graph = obtain_graph(spec, backend.max_opset, cache, part_of(on_progress, 0.05, 0.4))
    graph_inputs = graph.input_names()
    packed = {name: matrix for name, matrix in (packed or {}).items() if name in graph_inputs}
    used = {name: weights[name] for name in weights if name in graph_inputs and name not in packed}
    inputs = input_weights(spec, weight_mode, backend)
    bound = {name: weight for name, weight in used.items() if name in inputs}
    constants = {name: weight for name, weight in used.items() if name not in bound}
    onnx, key = graph.onnx, spec.key
    if packed:
        as_inputs = inputs.issuperset(packed)
        onnx, key = with_fp8(onnx, packed), key_of(key, FP8, as_inputs)
        (bound if as_inputs else constants).update({name: matrix.values for name, matrix in packed.items()})
        bound |= {scale_name(name): matrix.scale for name, matrix in packed.items()}
    if device.type == "cuda":
        torch.cuda.empty_cache()
    refittable = constants.keys() if weight_mode == REFIT else ()

    def check(plan: Plan) -> Verdict:
        engine = load_plan(backend, plan, key)
        try:
            on_progress(0.9)
            engine.bind(_within_reach(bound, backend.device))
            return verify(spec, engine, expected, weights)
        finally:
            engine.close()
            free_pinned_memory()

    building = part_of(on_progress, 0.4, 0.85)
    recipe = Recipe(spec, onnx, constants, refittable, key)
    plan, (error, working_bytes) = build_plan(backend, recipe, cache, building, check)
    on_progress(1.0)
    facts = {
        "architecture": spec.architecture.name,
        "control": spec.architecture.control,
        "dtype": dtype_name(spec.dtype),
        "weight_mode": weight_mode,
        "profile": spec.profile,
        "built_with": backend.built_with,
        "graph": {"key": key, "exporter": graph.exporter, "opset": graph.opset},
        "error": error,
        "working_bytes": working_bytes,
    }
    return Built(plan, bound, {name: weights[name] for name in weights if name not in graph_inputs}, facts)


def _within_reach(weights: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    there = {name: weight.contiguous() for name, weight in weights.items() if weight.device == device}
    elsewhere = {name: weight for name, weight in weights.items() if name not in there}
    return there | place(elsewhere, device, room_for_check(sum(each.nbytes for each in elsewhere.values()), device))
