"""The record of a prompt, as an API client reads it from a real server."""

import json
import re
import shutil
import time

import execution
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.image_weights import random_interpolator, random_upscaler
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.prompts import record_for, status_of
from comfyui_tensorrt_anvil.bridge.record import IN_PYTORCH_NS, ON_ENGINES, ON_ENGINES_NS, WORK, Record
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeEngine
from comfyui_tensorrt_anvil.runtime.wording import plain

from support import SIDE, assert_same_picture, checkpoint, crashing_node, export, load, run_node, unique
from support.adapters import kohya
from support.raw_bundles import never_timed

FREEU = {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2}
IMAGE = {"width": 64, "height": 64, "batch_size": 1, "color": 0x336699}
ENGINE = {"engine": node("AnvilLoad", engine_name="real.bundle")}


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    models = (base := tmp_path_factory.mktemp("status")) / "models"
    for folder in ("diffusion_models", "tensorrt"):
        (models / folder).mkdir(parents=True)
    shutil.copy(checkpoint("sd15"), models / "diffusion_models")
    path = folders.engine_path(export(load("sd15"), "onnxruntime"))
    (models / "tensorrt" / "real.bundle").write_bytes(never_timed(path))
    save(kohya("sd15"), models / "loras" / "fits.safetensors")
    save(kohya("flux"), models / "loras" / "other.safetensors")
    save(random_vae("wan", seed=7), models / "vae" / "wan.safetensors")
    (base / "custom_nodes").mkdir()
    shutil.copy(crashing_node.__file__, base / "custom_nodes")
    # Some packs mute the log, and the record must not depend on it.
    with running_server(base, ["--cpu", "--verbose", "ERROR"]) as running:
        yield running


def status(server, graph, on_progress=None):
    records = server.request(f"/anvil/status/{server.attempt(graph, on_progress).prompt_id}")
    for record in records.values():
        text = " ".join([record["headline"], *record["notes"]])
        assert not re.search(r"\0|`|Anvil[A-Z]|attn\d|[a-z]Block|\b1 (call|weight)s| 0\.0 GB", text)
    return records


def titled(title, entry):
    return {**entry, "_meta": {"title": title}}


def sampling(model, seed=0, side=SIDE):
    return prompts.sampling(model, side, SIDE, seed, steps=2)


def two_samplers(first, second, seed):
    graph = sampling(first, seed)
    inputs = graph["sampler"]["inputs"] | {"model": (second, 0), "latent_image": ("sampler", 0)}
    graph["save"]["inputs"]["samples"] = ("second", 0)
    return {**graph, "second": node("KSampler", **inputs)}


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

    graph |= {**two_samplers("pag", "fast", seed=1), "pag": titled("Renamed", graph["pag"])}
    both = status(server, graph)["fast"]
    assert both["state"] == "partial" and both["notes"][0] == alone["notes"][0].replace("My guidance", "Renamed")
    assert 0 < both["pytorch_share"] < alone["pytorch_share"]

    bare = status(server, {**accelerated(), **sampling("fast", seed=2)})["fast"]
    assert bare["pytorch_share"] == bare["build_seconds"] == 0 and "patches it" not in str(bare["notes"])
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
    assert records["fast"]["speed_up"] > 0 and records["fast"]["seconds_saved"] is not None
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


def test_any_reason_makes_a_run_partial_and_ratios_share_a_line():
    slower = "PyTorch is faster on this GPU: engines took {} times as long."
    reasons = {slower.format(ratio): ["the sequential"] for ratio in ("1.20", "10.50", "1.11")}
    record = Record(reasons=reasons | {slower.format("2.00"): ["the block"], "It keeps 'x'.": ["the block"]})
    record.counts.update((WORK, ON_ENGINES))
    shown = record.to_json()
    assert (shown["state"], shown["rows"]["In PyTorch"]) == ("partial", "under 1% of the work")
    assert shown["notes"] == [
        f"In PyTorch: the sequential, the block. {slower.format('1.11 to 10.50')}",
        "In PyTorch: the block. It keeps 'x'.",
    ]


@pytest.mark.full
def test_token_merging_is_partial(server):
    merged = node("TomePatchModel", model=("fast", 0), ratio=0.3)
    record = status(server, {**accelerated(), "tome": merged, **sampling("tome")})["fast"]
    assert record["state"] == "partial" and not record["rows"]["In PyTorch"].startswith("0%")


@pytest.mark.parametrize("name", ["AnvilExport run_sd15_1.bundle", "my AnvilLoad v1.5/old one.engine"])
def test_a_files_name_is_not_reworded(name):
    assert plain(f"Use AnvilLoad. {name} has `lora` off.") == f"Use Load Engine. {name} has lora off."


def test_a_record_is_kept_as_long_as_its_prompt_is_in_the_history(comfyui):
    queue, ids = execution.PromptQueue(None), [unique("prompt") for _ in range(1100)]
    for each in ids:
        record_for(queue, each, ENGINE, ["engine"]).counts.update((WORK, ON_ENGINES))
        queue.history[each] = {"prompt": (0, each, ENGINE), "status": {"messages": []}, "outputs": {}}
    assert status_of(queue, ids[0])["engine"]["headline"] == "Ran on engines."
    queue.delete_history_item(ids[0])
    assert status_of(queue, ids[0]) is None
    record_for(queue, "next", ENGINE, ["engine"])
    assert not record_for(queue, ids[0], ENGINE, ["engine"]).counts


def test_of_nodes_that_are_alike_only_the_one_that_is_used_speaks(server):
    graph = {name: titled(name.title(), ENGINE["engine"]) for name in ("unused", "first", "other")}
    graph["idle"] = titled("Unconnected", node("FreeU_V2", model=("other", 0), **FREEU | {"b1": 1.1}))
    graph["patch"] = titled("Used", node("FreeU_V2", model=("other", 0), **FREEU))
    for seed in (20, 21):
        records = status(server, {**graph, **two_samplers("first", "patch", seed)})
        assert (records["first"]["state"], records["other"]["state"]) == ("success", "failed")
        assert "the patch from Used. Remove it, or replace Other with" in records["other"]["headline"]
        assert records.get("unused", {"state": "idle"})["state"] == "idle"
    failed = status(server, {"x": titled("Bob", ENGINE["engine"]), **sampling("x", side=192)})["x"]
    assert "choose its new file in Bob. Or replace Bob with" in failed["headline"]


def test_an_accelerate_node_does_not_show_its_twins_run(server):
    graph = {**accelerated(), "twin": accelerated()["fast"], "unused": accelerated()["fast"]}
    graph["pag"] = node("PerturbedAttentionGuidance", model=("twin", 0), scale=3.0)
    records = status(server, {**graph, **two_samplers("fast", "pag", seed=22)})
    assert records["fast"]["pytorch_share"] == 0 < records["twin"]["pytorch_share"]
    assert records.get("unused", {"state": "idle"})["state"] == "idle"


def test_accelerate_behind_load_says_that_it_did_nothing(server):
    graph = {**ENGINE, "fast": node("AnvilAccelerate", model=("engine", 0)), **sampling("fast", seed=23)}
    assert status(server, graph)["fast"]["headline"] == "Nothing was built or run here."


def test_a_crash_without_a_message_is_not_called_cancelled(server):
    graph = {**ENGINE, "patch": node("Crashing", model=("engine", 0)), **sampling("patch")}
    assert status(server, graph)["engine"]["headline"] == "The run stopped with an error in KSampler."


@pytest.mark.full
def test_the_speed_at_export_is_that_of_the_engine_and_a_failure_to_time_costs_no_export(comfyui, monkeypatch):
    run, model = OnnxRuntimeEngine.run, load("sd15")
    with monkeypatch.context() as patch:
        patch.setattr(model.model, "memory_required", lambda shape: 2**60)
        fast = run_node("AnvilLoad", engine_name=export(model, "onnxruntime", timed=True, width=96, height=64))
    assert fast.engine.speed is None
    with monkeypatch.context() as patch:
        patch.setattr(OnnxRuntimeEngine, "run", lambda *given: torch.empty(2**60))
        export(model, "onnxruntime", timed=True, width=96, height=64)
    assert_same_picture(fast, model, width=96, height=64)
    monkeypatch.setattr(OnnxRuntimeEngine, "run", lambda *given: time.sleep(1) or run(*given))
    fast = run_node("AnvilLoad", engine_name=export(model, "onnxruntime", timed=True, width=96, height=64))
    assert fast.engine.speed.in_pytorch < 1 < fast.engine.speed.on_engine
    assert re.match(r"0\.\d\dx, measured at export for 96x64, a batch of 2 .*: [\d.]+ s a", str(fast.engine.speed))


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
    for seed, title in ((3, "Style"), (4, "Renamed")):
        other = status(server, {**ENGINE, "lora": titled(title, lora("other")), **sampling("lora", seed)})["engine"]
        assert other["state"] == "warning"
        assert other["notes"] == [f"None of the weights from {title} are for the engine's model."]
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
    renamed = status(server, {**graph, "rescale": titled("Mine", graph["rescale"])})["export"]
    assert renamed["notes"][-1].startswith("The file does not hold Mine:")

    speed, (name,) = first.records["export"]["rows"]["Speed-up"], first.outputs["export"]["text"]
    assert re.match(rf"\d+\.\d\dx, measured at export for {SIDE}x{SIDE}", speed)
    assert first.records["export"]["pytorch_share"] is None
    engine = {"it": node("AnvilLoad", engine_name=name)}
    loaded = status(server, {**engine, **sampling("it")})["it"]
    assert loaded["rows"]["Speed-up"] == server.request(f"/anvil/summary?name={name}")["rows"]["Speed-up"] == speed
    timing = run_node("AnvilLoad", engine_name=export(load("sd15"), "onnxruntime")).engine.speed
    assert loaded["speed_up"] == pytest.approx(timing.in_pytorch / timing.on_engine)
    assert loaded["seconds_saved"] == pytest.approx(2 * (timing.in_pytorch - timing.on_engine), abs=1e-6)  # two steps

    graph = {**engine, **two_samplers("it", "it", seed=1)}
    graph["second"]["inputs"]["cfg"] = 1.0  # a batch of 1
    mixed = status(server, graph)["it"]
    assert mixed["seconds_saved"] == loaded["seconds_saved"] and "in the calls that were timed" in str(mixed["rows"])
    other = status(server, {**engine, **prompts.sampling("it", SIDE, SIDE, steps=1, tokens=(154, 154))})["it"]
    assert other["speed_up"] is other["seconds_saved"] is None
    assert other["rows"]["Speed-up"] == speed and other["rows"]["Time saved"].startswith("not known")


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
