"""What the pack asks of ComfyUI's start. `trt-anvil bench --parts startup` measures the time."""

import os
import re
import shutil
import sys

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.startup import start

from support import SIDE, checkpoint

NODES = {"AnvilAccelerate", "AnvilExport", "AnvilLoad", "AnvilAccelerateVAE", "AnvilExportVAE", "AnvilLoadVAE"}


def with_broken(folder, packages, code):
    """An environment in which importing any of `packages` runs `code`."""
    folder.mkdir()
    for package in packages:
        (folder / f"{package}.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def test_the_nodes_appear_without_a_library_that_comfyui_has_not_loaded(tmp_path):
    # An import that is tried and caught would still end the process.
    packages = ("tensorrt", "tensorrt_rtx", "onnxruntime", "onnx_ir", "onnx")
    found = start(tmp_path, with_broken(tmp_path / "broken", packages, "import os; os._exit(3)"))
    assert set(found["nodes"]) >= NODES
    assert [name for name in found["imported"] if name.split(".")[0] not in {*sys.stdlib_module_names, "comfy"}] == []


@pytest.mark.full
def test_a_server_with_broken_backends_says_what_to_install_and_goes_on(comfyui, tmp_path):
    packages = ("tensorrt", "tensorrt_rtx", "onnxruntime")
    environment = with_broken(tmp_path / "broken", packages, "raise OSError('a library is missing')")
    (tmp_path / "models" / "diffusion_models").mkdir(parents=True)
    shutil.copy(source := checkpoint("sd15"), tmp_path / "models" / "diffusion_models")
    with running_server(tmp_path, ["--cpu"], environment=environment) as server:
        assert set(server.request("/object_info")) >= NODES
        error = server.attempt(prompts.export(source.name, SIDE, SIDE)).error
        assert "a library is missing" in error and re.search(r'pip install .*"onnxruntime>=', error)
        outcome = server.run({"model": prompts.unet_loader(source.name), **prompts.sampling("model", SIDE, SIDE)})
        assert server.latent(outcome).isfinite().all()
