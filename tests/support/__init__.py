"""Runs real ComfyUI nodes on narrow random models, as a graph would."""

import gc
import os
import uuid
from pathlib import Path
from unittest import mock

import comfy.model_management
import filelock
import folder_paths
import nodes
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.benchmarks.stand_ins import random_conditioning
from comfyui_tensorrt_anvil.bridge import exporting, folders
from comfyui_tensorrt_anvil.bridge.accelerate import compiler
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.errors import AnvilError

SIDE = 128
# Relative error of a sampled latent, by the dtype that PyTorch computed it in.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.025}
# What a LoRA, patch or input must change, so that ignoring it would fail at any of the tolerances.
VISIBLE = 0.06
RANGED = {
    "min_width": 64, "max_width": 1280, "min_height": 64, "max_height": 1280, "min_batch_size": 1, "max_batch_size": 4,
    "controlnet": True,
}  # fmt: skip

gc.freeze()  # or each collection would spend half a second on PyTorch's and ComfyUI's own objects


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def slow_except(cases, *quick):
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(*case) if isinstance(case, tuple) else slow(case) for case in cases]


def run_node(node_id, **inputs):
    """The node's first output."""
    return node_outputs(node_id, **inputs)[0]


def node_outputs(node_id, **inputs):
    node = nodes.NODE_CLASS_MAPPINGS[node_id]
    with torch.inference_mode():
        result = getattr(node(), node.FUNCTION)(**inputs)
    return getattr(result, "result", result)


def message_of(action, *args, **kwargs):
    with pytest.raises(AnvilError) as raised:
        action(*args, **kwargs)
    return str(raised.value)


def model_folder(name):
    return Path(folder_paths.models_dir) / name


def unique(name):
    return f"{name}-{uuid.uuid4().hex[:8]}"


def checkpoint(kind, seed=0):
    path = model_folder("diffusion_models") / f"{kind}-{seed}.safetensors"
    with filelock.FileLock(Path(os.environ["ANVIL_TEST_BASE"]) / f"{path.name}.lock"):
        return path if path.exists() else save(random_checkpoint(kind, seed), path)


def load(kind, seed=0):
    return load_file(checkpoint(kind, seed))


def load_file(path):
    return run_node("UNETLoader", unet_name=path.name, weight_dtype="default")


def export(model, backend, timed=False, **settings):
    """The engine's name. Equal exports are built once for the whole run. On a CPU, timing each would add minutes."""
    settings = {"filename_prefix": "test", "width": SIDE, "height": SIDE, "batch_size": 2, **settings}
    measure = exporting.measure if timed or model.load_device.type == "cuda" else lambda *given: ()
    with mock.patch.object(exporting, "measure", measure):
        return node_outputs("AnvilExport", model=model, backend=backend, **settings)[1]


def engine(kind, backend, **settings):
    return run_node("AnvilLoad", engine_name=export(load(kind), backend, **settings))


def accelerate(model, backend, **settings):
    return run_node("AnvilAccelerate", model=model, backend=backend, **settings)


def share(fast):
    """The part of the blocks' work that ran on engines in the latest sampler; 1 is all."""
    return fast.get_attachment("anvil").report.share


def reasons(fast):
    """Why the rest ran in PyTorch."""
    return fast.get_attachment("anvil").report.reasons()


def restart():
    """Forgets the engines and choices that this process holds."""
    comfy.model_management.unload_all_models()
    compiler._compilers.clear()


def prompt(model, seed, tokens=77, **values):
    ((context, extras),) = random_conditioning(model, seed, tokens)
    return [[context, {**extras, **values}]]


def sample(model, width=SIDE, height=SIDE, batch=1, positive=None, negative=None, steps=3, cfg=2.0, latent=None):
    return run_node(
        "KSampler",
        model=model,
        positive=positive or prompt(model, 1),
        negative=negative or prompt(model, 2),
        latent_image=latent or run_node("EmptyLatentImage", width=width, height=height, batch_size=batch),
        seed=7,
        steps=steps,
        cfg=cfg,
        sampler_name="euler",
        scheduler="simple",
        denoise=1.0,
    )["samples"]


def assert_matches(actual, expected, model):
    """`model` is the PyTorch model that gave `expected`."""
    assert actual.shape == expected.shape
    error, tolerance = relative_error(actual, expected), TOLERANCE[model.model.get_dtype_inference()]
    assert error < tolerance


def assert_same_picture(fast, model, **settings):
    actual = sample(fast, **settings)
    assert_matches(actual, sample(model, **settings), model)
    return actual


def assert_differs(first, second):
    difference = relative_error(first, second)
    assert difference > VISIBLE


def files_under(prefix):
    return [path for path in (folders.export_folder() / prefix).rglob("*") if path.is_file()]
