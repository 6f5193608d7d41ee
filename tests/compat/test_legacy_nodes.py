"""The five aliases: their inputs, the files that they write, and life beside the packs that they stand in for."""

import asyncio
import shutil
import time
from pathlib import Path

import folder_paths
import nodes
import pytest
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.profile import Size

from support import assert_same_picture, checkpoint, load, model_folder, node_outputs, prompt, run_node, unique
from support.adapters import kohya, lora_file, with_lora
from support.legacy_plans import installed, onnx_plan, original_loader, reforge_loader
from support.table import noise

pytestmark = pytest.mark.usefixtures("comfyui")

# Each number's default, least and greatest value, and step.
BATCH, SIDE, CONTEXT, FRAMES = (1, 1, 100, 1), (512, 256, 4096, 64), (1, 1, 128, 1), (14, 0, 1000, 1)
ONE, PIXELS, UNSET = (1, 1), (512, 1), (0, 0)
THEIRS = {
    "STATIC_TRT_MODEL_CONVERSION": {
        "model": (), "filename_prefix": ("tensorrt/ComfyUI_STAT",), "batch_size_opt": BATCH, "height_opt": SIDE,
        "width_opt": SIDE, "context_opt": CONTEXT, "num_video_frames": FRAMES,
    },
    "DYNAMIC_TRT_MODEL_CONVERSION": {
        "model": (), "filename_prefix": ("tensorrt/ComfyUI_DYN",),
        "batch_size_min": BATCH, "batch_size_opt": BATCH, "batch_size_max": BATCH,
        "height_min": SIDE, "height_opt": SIDE, "height_max": SIDE,
        "width_min": SIDE, "width_opt": SIDE, "width_max": SIDE,
        "context_min": CONTEXT, "context_opt": CONTEXT, "context_max": CONTEXT, "num_video_frames": FRAMES,
    },
    "TensorRTLoader": {"unet_name": (), "model_type": ()},
    "TensorRTExporterNode": {
        "model_name": (), "opt_width": PIXELS, "opt_height": PIXELS, "opt_batch_size": ONE, "enable_lora": (False,),
        "opt_context_mult": ONE, "num_video_frames": ONE, "filename_prefix": ("tensorrt/",),
        "min_width": UNSET, "max_width": UNSET, "min_height": UNSET, "max_height": UNSET,
        "min_batch_size": UNSET, "max_batch_size": UNSET, "min_context_mult": UNSET, "max_context_mult": UNSET,
    },
    "TensorRTLoaderNode": {"model_path": (), "model_type": ("SDXL",)},
}  # fmt: skip


def output_files(folder):
    return sorted(path for path in (Path(folder_paths.get_output_directory()) / folder).rglob("*") if path.is_file())


def run_with_defaults(node_id, **inputs):
    defaults = {name: numbers[0] for name, numbers in THEIRS[node_id].items() if numbers}
    node_outputs(node_id, **{**defaults, **inputs})


def static_export(model, prefix, **inputs):
    settings = {"height_opt": 128, "width_opt": 128, "batch_size_opt": 2, **inputs}
    run_with_defaults("STATIC_TRT_MODEL_CONVERSION", model=model, filename_prefix=prefix, **settings)


def reforge_export(kind, prefix, **inputs):
    settings = {"model_name": checkpoint(kind).name, "opt_width": 128, "opt_height": 128, "opt_batch_size": 2, **inputs}
    run_with_defaults("TensorRTExporterNode", filename_prefix=prefix, **settings)


@pytest.mark.parametrize("node_id", THEIRS)
def test_each_has_the_same_inputs_in_the_same_order(node_id):
    info = nodes.NODE_CLASS_MAPPINGS[node_id].GET_NODE_INFO_V1()
    inputs = {name: options for name, (_, options) in info["input"]["required"].items()}
    numbers = {
        name: tuple(options[key] for key in ("default", "min", "max", "step") if key in options)
        for name, options in inputs.items()
    }
    assert list(numbers.items()) == list(THEIRS[node_id].items()) and not info["input"].get("optional")
    assert all(options["tooltip"] for options in inputs.values())
    assert info["deprecated"] and info["category"] == "TensorRT"
    assert info["output_node"] == (node_id != "TensorRTLoader")
    assert info["output"] == (["MODEL"] if "Loader" in node_id else [])


def test_the_loaders_offer_their_packs_types():
    original, reforge = (
        nodes.NODE_CLASS_MAPPINGS[node_id].GET_SCHEMA().inputs[1].options
        for node_id in ("TensorRTLoader", "TensorRTLoaderNode")
    )
    assert original == [
        "sdxl_base", "sdxl_refiner", "sd1.x", "sd2.x-768v", "svd", "sd3", "auraflow", "flux_dev", "flux_schnell", "flux"
    ]  # fmt: skip
    assert reforge == ["SD15", "SDXL", "AuraFlow", "Flux", "SD3", "Anima", "SVD"]


_V1_PACK = """
class Theirs:
    is_theirs = True

NODE_CLASS_MAPPINGS = dict.fromkeys({ids}, Theirs)
"""
_V3_PACK = """
from comfy_api.latest import ComfyExtension, io

def theirs(node_id):
    schema = classmethod(lambda cls: io.Schema(node_id=node_id))
    return type("Theirs", (io.ComfyNode,), dict(is_theirs=True, define_schema=schema, execute=classmethod(print)))

class Extension(ComfyExtension):
    async def get_node_list(self):
        return [theirs(node_id) for node_id in {ids}]

def comfy_entrypoint():
    return Extension()
"""


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    ("source", "ids"), [(_V1_PACK, list(THEIRS)[:3]), (_V3_PACK, list(THEIRS)[3:])], ids=["original", "reforge"]
)
def test_an_installed_pack_keeps_its_nodes_in_either_order(monkeypatch, tmp_path, source, ids, ours_first):
    for table in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS", "LOADED_MODULE_DIRS"):
        monkeypatch.setattr(nodes, table, {})
    theirs = tmp_path / "earlier_pack.py"
    theirs.write_text(source.format(ids=ids))
    for path in (PACK, theirs) if ours_first else (theirs, PACK):
        assert asyncio.run(nodes.load_custom_node(str(path)))
    assert [node_id for node_id in THEIRS if hasattr(nodes.NODE_CLASS_MAPPINGS[node_id], "is_theirs")] == ids
    assert "AnvilLoad" in nodes.NODE_DISPLAY_NAME_MAPPINGS and not nodes.NODE_DISPLAY_NAME_MAPPINGS.keys() & ids
    assert "tensorrt" not in folder_paths.folder_names_and_paths  # which those packs add to, and list from


@pytest.mark.parametrize("prefix", ["../models/x", "tensorrt/../../x", "/tmp/x", "C:\\x", "..\\x"])
def test_a_prefix_cannot_leave_the_output_folder(prefix):
    with pytest.raises(AnvilError, match="leaves the output folder"):
        static_export(load("sdxl"), prefix)
    with pytest.raises(AnvilError, match="leaves the output folder"):
        reforge_export("sdxl", prefix)
    with pytest.raises(AnvilError, match=r"unet_name .* leaves the tensorrt folder"):
        original_loader(prefix, "sd1.x")


def test_exports_that_cannot_work_stop_with_the_reason():
    folder = unique("refused")
    with pytest.raises(AnvilError, match="num_video_frames is 0, but this is a video model"):
        static_export(load("svd"), f"{folder}/x", num_video_frames=0)
    with pytest.raises(UnsupportedError, match="an engine already"):
        static_export(original_loader(installed(onnx_plan("sdxl")), "sdxl_base"), f"{folder}/x")
    with pytest.raises(UnsupportedError, match="does not know the network"):
        static_export(load("pixart"), f"{folder}/x")
    with pytest.raises(AnvilError, match=r"There is no 'absent\.safetensors'"):
        run_with_defaults("TensorRTExporterNode", model_name="absent.safetensors")
    assert not output_files(folder)


@pytest.mark.full
def test_no_export_overwrites_a_file_and_the_same_one_builds_once(log):
    folder = f"tensorrt/{unique('counted')}"
    theirs = (
        Path(folder_paths.get_output_directory())
        / folder
        / f"{time.strftime('%Y')}_$stat-b-2-h-128-w-128_00001_.engine"
    )
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(b"ftrt, from an earlier pack")
    for seed in (0, 1, 0):
        static_export(load("sdxl", seed), f"{folder}/%year%")
    files = output_files(folder)
    assert [path.name for path in files] == [theirs.name.replace("00001", f"0000{n}") for n in (1, 2, 3)]
    assert theirs.read_bytes() == b"ftrt, from an earlier pack" and "nothing was built" in log.text

    model, lora = load("sdxl", 1), lora_file(kohya("sdxl"))
    name = f"{files[2].parent.name}\\{files[2].name}"  # as saved on Windows
    assert_same_picture(with_lora(original_loader(name, "sd1.x"), lora), with_lora(model, lora))
    assert "records that its model is SDXL, so model_type 'sd1.x' is not used" in log.text
    assert_same_picture(run_node("AnvilLoad", engine_name=name), model)


@pytest.mark.full
def test_reforges_names_zeros_and_lora_switch():
    folder = unique("reforge")
    reforge_export("sd15", f"tensorrt/{folder}/", min_width=256, max_width=64)
    weights = safetensors.torch.load_file(checkpoint("sd15", seed=1))
    whole = model_folder("checkpoints") / f"{folder}.safetensors"
    save({f"model.diffusion_model.{name}": weight for name, weight in weights.items()}, whole)
    reforge_export("sd15", f"tensorrt/{folder}/", model_name=whole.name)
    files = output_files(f"tensorrt/{folder}")
    assert [path.name for path in files] == ["BS2_W128_H128_CM1.SD15.engine", "BS2_W128_H128_CM1_2.SD15.engine"]
    fast = reforge_loader(f"{folder}/{files[0].name}", "SD15")
    assert_same_picture(fast, load("sd15"))
    with pytest.raises(UnsupportedError, match="lora off"):
        with_lora(fast, lora_file(kohya("sd15")))
    assert_same_picture(reforge_loader(f"{folder}/{files[1].name}", "SD15"), load("sd15", seed=1))
    namesake = Path(shutil.copy(whole, model_folder("diffusion_models")))
    with pytest.raises(AnvilError, match="in both checkpoints and diffusion_models"):
        reforge_export("sd15", f"tensorrt/{folder}/", model_name=whole.name)
    namesake.unlink()


@pytest.mark.full
def test_svd_counts_frames_in_its_name_and_clips_in_its_range():
    folder, model = unique("svd"), load("svd")
    static_export(model, f"tensorrt/{folder}/SVD", num_video_frames=3)
    (file,) = output_files(f"tensorrt/{folder}")
    assert file.name == "SVD_$stat-b-6-h-128-w-128_00001_.engine"
    assert open_bundle(file).manifest.profile.opt == Size(2, 128, 128, 1, 3)
    image = {"concat_latent_image": noise(1, 4, 16, 16)}
    inputs = {"positive": prompt(model, 1, 1, **image), "negative": prompt(model, 2, 1, **image)}
    fast = original_loader(f"{folder}/{file.name}", "svd")
    assert_same_picture(fast, model, latent={"samples": torch.zeros(3, 4, 16, 16)}, **inputs)


@pytest.mark.full
def test_anima_is_a_bundle_and_counts_latent_frames():
    folder = unique("anima")
    reforge_export("anima", f"tensorrt/{folder}/", num_video_frames=2)
    (file,) = output_files(f"tensorrt/{folder}")
    assert file.name == "BS2_W128_H128_CM1_VF2.Anima.bundle"
    fast, latent = reforge_loader(f"{folder}/{file.name}", "Anima"), {"samples": torch.zeros(1, 16, 2, 16, 16)}
    assert_same_picture(fast, load("anima"), latent=latent)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["flux", "flux_schnell"])
def test_swarmuis_flux_keeps_its_schedule_under_any_name(kind):
    folder, model = f"swarmtemptrt/{unique('guid')}/", load(kind)
    sizes = {f"{side}_{end}": 128 for side in ("width", "height") for end in ("min", "opt")}
    run_with_defaults(
        "DYNAMIC_TRT_MODEL_CONVERSION", model=model, filename_prefix=folder, **sizes, batch_size_opt=2,
        batch_size_max=2, context_max=128, num_video_frames=25,
    )  # fmt: skip
    (file,) = output_files(folder)
    assert open_bundle(file).manifest.profile.max.tokens == 16384
    moved = model_folder("tensorrt") / f"{unique(kind)}_TensorRT.engine"
    moved.parent.mkdir(exist_ok=True)
    shutil.move(file, moved)
    assert_same_picture(original_loader(moved.name, "flux"), model, width=192)
