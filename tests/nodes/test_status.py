"""The record of a prompt, as an API client reads it from a real server."""

import json
import re
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.image_weights import random_interpolator, random_upscaler
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.record import IN_PYTORCH_NS, ON_ENGINES, ON_ENGINES_NS, WORK, Record

from support import SIDE, checkpoint, export, load
from support.adapters import kohya

FREEU = {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}
IMAGE = {"width": 64, "height": 64, "batch_size": 1, "color": 0x336699}
ENGINE = {"engine": node("AnvilLoad", engine_name="real.bundle")}


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    models = (base := tmp_path_factory.mktemp("status")) / "models"
    for folder in ("diffusion_models", "tensorrt"):
        (models / folder).mkdir(parents=True)
    shutil.copy(checkpoint("sd15"), models / "diffusion_models")
    shutil.copy(folders.engine_path(export(load("sd15"), "onnxruntime")), models / "tensorrt" / "real.bundle")
    save(kohya("sd15"), models / "loras" / "fits.safetensors")
    save(kohya("flux"), models / "loras" / "other.safetensors")
    save(random_vae("wan", seed=7), models / "vae" / "wan.safetensors")
    # Some packs mute the log, and the record must not depend on it.
    with running_server(base, ["--cpu", "--verbose", "ERROR"]) as running:
        yield running


def status(server, graph, on_progress=None):
    records = server.request(f"/anvil/status/{server.attempt(graph, on_progress).prompt_id}")
    for record in records.values():
        text = " ".join([record["headline"], *record["notes"]])
        assert not re.search(r"`|Anvil[A-Z]|attn\d|[a-z]Block|\b1 (call|weight)s| 0\.0 GB", text)
    return records


def titled(title, entry):
    return {**entry, "_meta": {"title": title}}


def sampling(model, seed=0, side=SIDE):
    return prompts.sampling(model, side, SIDE, seed, steps=2)


def accelerated():
    return {
        "loader": prompts.unet_loader(checkpoint("sd15").name),
        "fast": node("AnvilAccelerate", model=("loader", 0)),
    }


def lora(name):
    return node("LoraLoaderModelOnly", model=("engine", 0), lora_name=f"{name}.safetensors", strength_model=1.0)


def test_two_samplers_add_up_and_the_second_hides_nothing_of_the_first(server):
    graph = {**accelerated(), **sampling("pag")}
    graph["pag"] = titled("My guidance", node("PerturbedAttentionGuidance", model=("fast", 0), scale=3.0))
    alone = status(server, graph)["fast"]
    assert alone["state"] == "partial" and 0 < alone["pytorch_share"] < 1
    assert "My guidance patches it" in alone["notes"][0]
    assert alone["build_seconds"] > 0 and "Build" in alone["rows"]
    assert alone["rows"]["Speed-up"].startswith(f"{alone['speed_up']:.2f}x")
    assert (alone["seconds_saved"] > 0) == (alone["speed_up"] > 1)

    graph |= sampling("pag", seed=1)
    graph["second"] = node(
        "KSampler", **graph["sampler"]["inputs"] | {"model": ("fast", 0), "latent_image": ("sampler", 0)}
    )
    graph["save"]["inputs"]["samples"] = ("second", 0)
    both = status(server, graph)["fast"]
    assert both["state"] == "partial" and both["notes"] == alone["notes"]
    assert 0 < both["pytorch_share"] < alone["pytorch_share"]

    plain = status(server, {**accelerated(), **sampling("fast", seed=2)})["fast"]
    assert plain["pytorch_share"] == plain["build_seconds"] == 0 and "patches it" not in str(plain["notes"])
    again = status(server, {**accelerated(), **sampling("fast", seed=2)})["fast"]
    assert again["state"] == "idle" and again["speed_up"] is None
    with pytest.raises(RuntimeError, match="No prompt 'unknown'"):
        server.request("/anvil/status/unknown")


@pytest.mark.full
def test_a_decode_on_an_engine_does_not_hide_an_encode_in_pytorch(server):
    graph = {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "export": node("AnvilExportVAE", vae=("vae", 0), filename_prefix="half", target="decoder"),
        "fast": node("AnvilLoadVAE", vae=("vae", 0), encoder="auto", decoder=("export", 0)),
        "image": node("EmptyImage", **IMAGE),
        "encode": node("VAEEncode", vae=("fast", 0), pixels=("image", 0)),
        "decode": node("VAEDecode", vae=("fast", 0), samples=("encode", 0)),
        "show": node("PreviewImage", images=("decode", 0)),
    }
    records = status(server, graph)
    assert records["fast"]["state"] == "partial" and 0 < records["fast"]["pytorch_share"] < 1
    assert "No encoder in the tensorrt folders" in records["fast"]["notes"][0]
    assert records["export"]["headline"] == "Built." and "half_" in records["fast"]["linked_files"]["decoder"]


@pytest.mark.full
def test_an_upscaler_and_an_interpolator_show_their_figures(server):
    save(random_upscaler("esrgan"), server.base / "models" / "upscale_models" / "up.safetensors")
    save(random_interpolator("rife"), server.base / "models" / "frame_interpolation" / "rife.safetensors")
    graph = {
        "image": node("EmptyImage", **IMAGE | {"batch_size": 2}),
        "rife": node("FrameInterpolationModelLoader", model_name="rife.safetensors"),
        "fast rife": node("AnvilAccelerateInterpolator", interp_model=("rife", 0)),
        "frames": node("FrameInterpolate", interp_model=("fast rife", 0), images=("image", 0), multiplier=2),
        "up": node("UpscaleModelLoader", model_name="up.safetensors"),
        "fast up": node("AnvilAccelerateUpscaler", upscale_model=("up", 0)),
        "large": node("ImageUpscaleWithModel", upscale_model=("fast up", 0), image=("frames", 0)),
        "show": node("PreviewImage", images=("large", 0)),
    }
    records = status(server, graph)
    assert set(records) == {"fast rife", "fast up"}
    for record in records.values():
        assert record["pytorch_share"] == 0 and record["speed_up"] > 0 and record["build_seconds"] > 0


def test_the_figures_come_from_the_counts():
    record = Record(backend="TensorRT", build_seconds=130)
    record.counts.update({WORK: 8, ON_ENGINES: 6, IN_PYTORCH_NS: 12 * 10**9, ON_ENGINES_NS: 8 * 10**9})
    assert record.to_json()["rows"] == {
        "Speed-up": "1.50x in the part on engines",
        "Time saved": "about 4.0 s",
        "Build": "2 min 10 s, repaid in 33 such runs",
        "In PyTorch": "25% of the work",
        "Backend": "TensorRT",
    }
    record.counts.update({ON_ENGINES: 2, ON_ENGINES_NS: 8 * 10**9})
    slower = record.to_json()
    assert slower["state"] == "warning" and slower["rows"]["Time lost"] == "about 4.0 s"


def test_load_shows_why_a_sampler_failed_and_invents_no_speed_up(server):
    ran = status(server, {**ENGINE, **sampling("engine")})["engine"]
    assert ran["state"] == "success" and ran["pytorch_share"] == 0 and ran["speed_up"] is ran["seconds_saved"] is None
    patches = {
        "My FreeU": titled("My FreeU", node("FreeU_V2", model=("engine", 0), **FREEU)),
        "PerturbedAttentionGuidance": node("PerturbedAttentionGuidance", model=("engine", 0), scale=3.0),
        "TorchCompileModel": node("TorchCompileModel", model=("engine", 0), backend="inductor"),
        "My LoRA": titled("My LoRA", {**lora("fits"), "class_type": "LoraLoaderBypassModelOnly"}),
    }
    for title, patch in patches.items():
        failed = status(server, {**ENGINE, "patch": patch, **sampling("patch")})["engine"]
        assert failed["state"] == "failed"
        assert f"contain the patch from {title}. Remove it, or replace Load Engine with" in failed["headline"]
    # ComfyUI's cache gives this node the output of the one above.
    failed = status(server, {"other": ENGINE["engine"], **sampling("other", side=192)})["other"]
    assert failed["state"] == "failed" and "max_width = 192" in failed["headline"]


def test_what_is_said_of_a_lora_lasts_exactly_as_long_as_the_lora(server):
    for seed in (1, 2):
        fits = status(server, {**ENGINE, "lora": lora("fits"), **sampling("lora", seed)})["engine"]
        assert fits["state"] == "success" and "patched weights reached the engine" in fits["notes"][0]
    for seed in (3, 4):
        other = status(server, {**ENGINE, "lora": titled("Style", lora("other")), **sampling("lora", seed)})["engine"]
        assert other["state"] == "warning"
        assert other["notes"] == ["None of the weights from Style are for the engine's model."]
    assert status(server, {**ENGINE, **sampling("engine", 5)})["engine"]["notes"] == []


def test_export_says_that_it_builds_and_keeps_its_warning_when_cached(server):
    graph = prompts.export(checkpoint("sd15").name, SIDE, SIDE)
    graph["rescale"] = node("RescaleCFG", model=("loader", 0), multiplier=0.7)
    graph["export"]["inputs"]["model"] = ("rescale", 0)
    first = server.run(graph)
    assert any(text.startswith("Building the engine") for text in first.texts["export"])
    assert first.records["export"]["build_seconds"] > 0
    for record in (first.records["export"], status(server, graph)["export"]):
        assert record["state"] == "warning" and first.outputs["export"]["text"][0] in str(record["notes"])
        assert record["notes"][-1] == "The file does not hold RescaleCFG: add that node again after the loader."


def test_an_error_in_another_node_or_cancel_leaves_no_node_working(server):
    graph = {**accelerated(), **prompts.sampling("fast", SIDE, SIDE, seed=9, steps=500)}
    cancelled = status(server, graph, lambda *_: server.request("/interrupt", {}))["fast"]
    assert (cancelled["state"], cancelled["headline"]) == ("stopped", "Cancelled.")
    graph = {**ENGINE, **sampling("engine", seed=9)}
    graph["broken"] = node("LatentBatch", samples1=("sampler", 0), samples2=("wide", 0))
    graph["wide"], graph["save"]["inputs"]["samples"] = (
        node("EmptySD3LatentImage", **graph["latent"]["inputs"]),
        ("broken", 0),
    )
    outcome = server.attempt(graph)
    assert outcome.status == "error"
    assert server.request(f"/anvil/status/{outcome.prompt_id}")["engine"]["state"] == "success"


@pytest.mark.parametrize(
    "loader",
    [
        node("AnvilLoad", engine_name="gone.bundle"),
        node("TensorRTLoader", unet_name="gone.bundle", model_type="sd1.x"),
        node("TensorRTLoaderNode", model_path="gone.bundle", model_type="SD15"),
        node("AnvilLoadVAE", vae=("vae", 0), encoder="auto", decoder="gone.bundle"),
    ],
    ids=lambda loader: loader["class_type"],
)
def test_a_missing_file_is_one_error_that_names_it(server, loader):
    graph = {"vae": node("VAELoader", vae_name="wan.safetensors"), "it": loader}
    with pytest.raises(RuntimeError) as refusal:
        server.run({**graph, "show": node("PreviewAny", source=("it", 0))})
    (error,) = json.loads(str(refusal.value).partition(": ")[2])["node_errors"]["it"]["errors"]
    assert "gone.bundle" in error["details"] and loader["inputs"][error["extra_info"]["input_name"]] == "gone.bundle"
