"""What these tests share."""

import json
import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle

from support import checkpoint, export, load, slow_node
from support.browser import open_comfyui
from support.raw_bundles import never_timed

EXAMPLES = sorted(path.stem.removeprefix("Anvil - ") for path in (PACK / "example_workflows").glob("*.json"))
MODEL_FOLDERS = (
    "checkpoints", "diffusion_models", "text_encoders", "vae", "loras", "controlnet", "upscale_models",
    "frame_interpolation",
)  # fmt: skip
PANEL, STATUS = ".anvil-engines", ".anvil-status"
BOTH_RENDERERS = pytest.mark.parametrize(
    "nodes_2", [False, pytest.param(True, marks=pytest.mark.full)], ids=["canvas", "nodes_2"]
)


def example(name):
    return json.loads((PACK / "example_workflows" / f"Anvil - {name}.json").read_text(encoding="utf-8"))


def open_with_files(base):
    """A real model and VAE. The examples' files are empty, as validation needs only their names."""
    for name in re.findall(r'"([\w.-]+\.(?:safetensors|png|mp4))"', json.dumps(list(map(example, EXAMPLES)))):
        for folder in [f"models/{each}" for each in MODEL_FOLDERS] if name.endswith("safetensors") else ["input"]:
            (base / folder).mkdir(parents=True, exist_ok=True)
            (base / folder / name).touch()
    shutil.copy(checkpoint("sd15"), base / "models" / "diffusion_models")
    save(random_vae("wan", seed=27), base / "models" / "vae" / "wan.safetensors")
    (base / "models" / "tensorrt").mkdir()
    (base / "custom_nodes").mkdir()
    shutil.copy(slow_node.__file__, base / "custom_nodes")
    return open_comfyui(base)


def install_engine(editor):
    path = engine_file(editor, "real.bundle")
    path.write_bytes(never_timed(folders.engine_path(export(load("sd15"), "onnxruntime"))))
    return open_bundle(path).manifest


def engine_file(editor, name):
    return editor.server.base / "models" / "tensorrt" / name


def decoding(fast):
    return {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "fast": fast,
        "latent": node("EmptyHunyuanLatentVideo", width=64, height=64, length=1),
        "decode": node("VAEDecode", vae=("fast", 0), samples=("latent", 0)),
        "preview": node("PreviewImage", images=("decode", 0)),
    }


def said_until(editor, prompt, outcome):
    """Run the prompt. Gives all that its node 'fast' has shown by the end."""
    editor.open(prompt, "fast")
    editor.page.evaluate(
        """selector => {
            const panel = app.graph.getNodeById("fast").widgets.find(({ name }) => name === "anvil_status");
            const status = panel.element.querySelector(selector);
            window.said = [];
            new MutationObserver(() => said.push(status.textContent)).observe(status, { childList: true });
        }""",
        STATUS,
    )
    editor.queue()
    editor.expect(editor.shown(STATUS)).to_contain_text(re.compile(outcome))
    editor.expect_whole(STATUS)
    editor.wait_until_idle()
    return "\n".join(editor.page.evaluate("said"))
