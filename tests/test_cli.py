"""The trt-anvil command, and the summary of a bundle that it shares with the browser."""

import dataclasses
import platform

import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.runtime.bundle import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith
from comfyui_tensorrt_anvil.runtime.errors import BundleError
from comfyui_tensorrt_anvil.runtime.summary import summarize

from support import export, load

CPU = torch.device("cpu")


@pytest.fixture
def bundle(comfyui):
    return folders.engine_path(export(load("sd15"), "onnxruntime"))


def rewritten(bundle, path, **changes):
    """A file with only a manifest, so that nothing can depend on its plan."""
    manifest = dataclasses.replace(open_bundle(bundle).manifest, **changes)
    return write_bundle(path, manifest, {"plan": {"engine": torch.zeros(1)}}).path


def test_a_summary_says_what_the_engine_takes(bundle, tmp_path):
    summary = summarize(rewritten(bundle, tmp_path / "a.bundle"), CPU, folders.cache())
    assert (summary.runs_here, summary.reason) == (True, "")
    expected = {
        "Model": "SD15", "Checkpoint": "sd15-0.safetensors", "Sizes": "128x128", "Batch": "any, 2 in one call",
        "Prompt": "up to 1024 tokens", "LoRA": "yes", "ControlNet": "no", "Precision": "float32",
    }  # fmt: skip
    assert summary.rows.items() >= expected.items()
    assert summary.rows["Built with"].startswith("ONNX Runtime") and float(summary.rows["Error against PyTorch"]) < 1e-4


def test_a_summary_names_both_machines_and_refuses_a_bad_file(bundle, tmp_path):
    foreign = BuiltWith("tensorrt", "10.16.1", "NVIDIA GeForce RTX 4090", "Windows")
    summary = summarize(rewritten(bundle, tmp_path / "a.bundle", built_with=foreign), CPU, folders.cache())
    assert not summary.runs_here
    assert str(foreign) in summary.reason and f"the CPU ({platform.system()})" in summary.reason
    for damaged in ({"weight_mode": "other"}, {"error": "none"}):
        with pytest.raises(BundleError, match=r"b\.bundle"):
            summarize(rewritten(bundle, tmp_path / "b.bundle", **damaged), CPU, folders.cache())
