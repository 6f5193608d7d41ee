"""The steps of an export, one at a time."""

import contextlib
import copy
from types import SimpleNamespace

import comfy.model_management
import torch

from comfyui_tensorrt_anvil.arch import architecture_of
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.exporting import ExportSettings
from comfyui_tensorrt_anvil.export.meta_model import META, make_meta_model, weights_of
from comfyui_tensorrt_anvil.export.passes.planning import Planner
from comfyui_tensorrt_anvil.export.spec import GraphSpec
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.program.runner import Runner, program_in
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from . import SIDE

# The steps that each leaves to PyTorch.
PARTITIONS = {"inside": set(), "attention": {"attention"}, "matmuls": {"attention", "linear"}}


def choose_partition(monkeypatch, name):
    # On the CPU, `auto` keeps all inside, so these exports are shared with other tests'.
    inside = "auto" if comfy.model_management.cpu_mode() else "engine"
    for variable, op in (("ANVIL_ATTENTION", "attention"), ("ANVIL_PRODUCTS", "linear")):
        monkeypatch.setenv(variable, "pytorch" if op in PARTITIONS[name] else inside)


def program_of(fast):
    return program_in(fast.engine.bundle.section("plan"))


def holes_of(fast):
    """As in PARTITIONS."""
    return {step.op for step in program_of(fast).steps} & PARTITIONS["matmuls"]


def spec_for(model, dtype, **settings):
    network, config = model.model.diffusion_model, model.model.model_config.unet_config
    export = ExportSettings(**{"filename_prefix": "", "width": SIDE, "height": SIDE, "batch_size": 2, **settings})
    architecture = architecture_of(model.model, network, export.controlnet)
    meta_model = make_meta_model(type(network), config, dtype)
    return GraphSpec(architecture, meta_model, dtype, export.profile(architecture), weights_of(meta_model))


def true_weights(model, spec):
    own = weights_of(model.model.diffusion_model)
    return {name: own[name].detach().to("cpu", layout.dtype) for name, layout in spec.weights.items()}


def assert_builds(model, spec, backend, on_progress=ignore_progress):
    """As AnvilExport builds it, though without a GPU no weight can be marked refittable."""
    planner, weights = Planner(spec, backend, folders.cache(), ignore_progress), true_weights(model, spec)
    plan = planner.build(weights, False, on_progress, False)
    engines = [plan[f"piece{index}/engine"].nbytes for index in planner.program.subgraphs]
    assert sum(engines) > sum(weights[name].nbytes for name in planner.constants if name.endswith("weight")) + 2**14


def runner_for(module, inputs_at, backend, packed=None):
    """Plans a module as if it were a network. `inputs_at` gives its inputs by name, for a length from 1 to 64."""
    meta_model, traced, other = copy.deepcopy(module).to(META), inputs_at(7), inputs_at(11)
    spec = SimpleNamespace(
        architecture=SimpleNamespace(traced_forward=lambda network, inputs, options: network(**inputs)),
        meta_model=meta_model,
        dtype=torch.float32,
        profile=SimpleNamespace(min=1, opt=7, max=64),
        weights=weights_of(meta_model),
        packed=packed or {},
        inputs_at=inputs_at,
        trace_inputs={name: each.to(META) for name, each in traced.items()},
        dynamic_axes={
            name: [axis for axis, side in enumerate(each.shape) if side != other[name].shape[axis]]
            for name, each in traced.items()
        },
    )
    opened = open_backend(backend, comfy.model_management.get_torch_device(), folders.cache())
    plan = Planner(spec, opened, folders.cache(), ignore_progress).build({}, False, ignore_progress, False)
    return contextlib.closing(Runner.load(opened, plan, type(module).__name__))
