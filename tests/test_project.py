"""What users' workflows and installs depend on, and the rules of the layout."""

import ast
from pathlib import Path

import nodes
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LAYERS = ["nodes", "compat", "bridge", "export", "refit", "arch", "runtime"]
# Saved workflows store widget values by position, so new inputs may only be added at the end.
RELEASED = {
    "AnvilAccelerate": {
        "model": None, "backend": "auto", "on_unsupported": "pytorch", "shapes": "any", "precision": "auto",
    },
    "AnvilExport": {
        "model": None, "filename_prefix": "anvil", "width": 1024, "height": 1024, "batch_size": 1, "frames": 1,
        "min_width": 0, "max_width": 0, "min_height": 0, "max_height": 0, "min_batch_size": 0, "max_batch_size": 0,
        "max_prompt_tokens": 1024, "lora": True, "controlnet": False, "precision": "auto", "backend": "auto",
    },
    "AnvilLoad": {"engine_name": None, "model": None},
    "AnvilAccelerateVAE": {"vae": None, "target": "both", "tile": "auto", "backend": "auto"},
    "AnvilExportVAE": {
        "vae": None, "filename_prefix": "anvil", "target": "both", "tile": "auto", "frames": 0, "backend": "auto",
    },
    "AnvilLoadVAE": {"vae": None, "encoder": "auto", "decoder": "auto"},
    "AnvilAccelerateUpscaler": {
        "upscale_model": None, "backend": "auto", "on_unsupported": "pytorch", "precision": "auto",
    },
    "AnvilAccelerateInterpolator": {"interp_model": None, "backend": "auto", "on_unsupported": "pytorch"},
}  # fmt: skip


@pytest.mark.parametrize("node_id", RELEASED)
def test_inputs_keep_their_names_order_and_defaults(comfyui, node_id):
    inputs = nodes.NODE_CLASS_MAPPINGS[node_id].GET_SCHEMA().inputs
    assert [(each.id, getattr(each, "default", None)) for each in inputs] == list(RELEASED[node_id].items())
    assert all(each.tooltip for each in inputs)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_only_downwards(layer):
    for path in (ROOT / layer).rglob("*.py"):
        to_root = len(path.relative_to(ROOT).parts)
        for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(statement, ast.ImportFrom) and statement.level == to_root:
                assert statement.module.split(".")[0] in LAYERS[LAYERS.index(layer) + 1 :], path
            elif isinstance(statement, ast.Import | ast.ImportFrom) and not getattr(statement, "level", 0):
                name = getattr(statement, "module", None) or statement.names[0].name
                assert not name.startswith(("tensorrt", "comfyui_tensorrt_anvil")), path
                assert layer not in ("refit", "runtime") or not name.startswith(("comfy", "folder_paths")), path


def test_the_requirements_leave_torch_alone_and_comfyui_reads_the_registry_fields():
    from comfy_config.config_parser import extract_node_configuration

    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    wanted = list(map(Requirement, lines))

    def installed_on(platform):
        return [each.name for each in wanted if not each.marker or each.marker.evaluate(platform)]

    wheels = ["tensorrt-rtx-cu12-libs", "tensorrt-rtx-cu12-bindings"]
    others = ["onnx", "onnx-ir", "onnxruntime-gpu", "safetensors", "numpy", "blake3"]
    assert installed_on({"sys_platform": "win32", "platform_machine": "AMD64"}) == [*wheels, *others]
    assert installed_on({"sys_platform": "linux", "platform_machine": "x86_64"}) == [*wheels, "tensorrt-cu12", *others]
    assert {limit.operator for each in wanted for limit in each.specifier} == {">="}  # so nothing is downgraded
    project = extract_node_configuration(str(ROOT)).project
    assert project.supported_comfyui_version == ">=0.30.0" and project.supported_accelerators == ["GPU :: NVIDIA CUDA"]
    assert not any("torch" in requirement for requirement in project.dependencies)
