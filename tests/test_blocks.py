"""Repeated blocks are traced once for each kind, and each still computes with its own weights."""

import comfy.model_management
import comfy.supported_models
import pytest
import torch

from comfyui_tensorrt_anvil.arch import architecture_of
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_weight
from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.exporting import ExportSettings
from comfyui_tensorrt_anvil.export import tracing
from comfyui_tensorrt_anvil.export.build import REFIT, build_checked
from comfyui_tensorrt_anvil.export.meta_model import META, PlainOps, make_meta_model, weights_of
from comfyui_tensorrt_anvil.export.spec import GraphSpec
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import RANGED, SIDE

# The narrow models of the other architectures repeat their blocks already.
DEEPER = {
    "sd35_medium": ({"num_blocks": 5, "x_block_self_attn_layers": [0, 1]}, 2),
    "auraflow": ({"n_double_layers": 2, "n_layers": 4}, 2),
    "z_image": ({"n_layers": 2, "n_refiner_layers": 2}, 3),
    "svd": ({"transformer_depth": [2, 0]}, 2),
}


@pytest.mark.full_on_gpu
@pytest.mark.parametrize(
    "kind", ["sd35_medium", *(pytest.param(each, marks=pytest.mark.full) for each in [*DEEPER][1:])]
)
def test_a_deeper_network_is_traced_by_kind_and_matches_pytorch(kind, backend, monkeypatch, empty_cache):
    settings, kinds = DEEPER[kind]
    config = getattr(comfy.supported_models, MODELS[kind].config_class)({**MODELS[kind].narrow, **settings})
    config.custom_operations = PlainOps
    model, device = config.get_model({}, device=META), comfy.model_management.get_torch_device()
    opened = open_backend(backend, device, folders.cache())
    dtype = opened.compute_dtype(config.supported_inference_dtypes[0])
    architecture = architecture_of(model, model.diffusion_model)
    meta_model = make_meta_model(type(model.diffusion_model), config.unet_config, dtype)
    ranges = {name: end for name, end in RANGED.items() if name != "controlnet"}
    ranges |= {"frames": 3, "max_batch_size": 1} if architecture.is_video else {}
    profile = ExportSettings("", SIDE, SIDE, 1, **ranges).profile(architecture)
    spec = GraphSpec(architecture, meta_model, dtype, profile, weights_of(meta_model))
    weights = {name: random_weight(name, each.shape, 0).to(each.dtype) for name, each in spec.weights.items()}
    inlined, with_blocks = [], tracing.with_blocks
    monkeypatch.setattr(
        tracing, "with_blocks", lambda rest, blocks: inlined.extend(blocks) or with_blocks(rest, blocks)
    )

    with torch.inference_mode():
        built = build_checked(spec, weights, REFIT, opened, device, folders.cache(), ignore_progress)
    assert len(inlined) == kinds and built.facts["graph"]["exporter"] == "dynamo"
    assert built.facts["error"] < (1e-4 if dtype == torch.float32 else 0.03)
    assert not any("forward" in vars(module) for module in meta_model.modules())
