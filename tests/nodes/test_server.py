"""A real ComfyUI server, through its prompt queue. On a GPU it has its default flags, and so dynamic VRAM."""

import functools
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.program.runner import program_in

from support import SIDE, TOLERANCE, assert_differs, checkpoint, evicting_node, load, meddling_node
from support.adapters import convolutions, kohya, norm_diffs
from support.raw_bundles import zero_a_block


def picture(server, graph, model="model", **settings):
    outcome = server.run({**graph, **prompts.sampling(model, SIDE, SIDE, **settings)})
    return server.latent(outcome), outcome


def install(base, kind):
    (base / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
    shutil.copy(checkpoint(kind), base / "models" / "diffusion_models")
    for seed in (1, 2):
        extra = {} if kind in ("flux", "wan") else {**convolutions(kind, seed), **norm_diffs(kind, seed)}
        save({**kohya(kind, seed), **extra}, base / "models" / "loras" / f"{seed}.safetensors")
    return checkpoint(kind).name, TOLERANCE[load(kind).model_dtype()]


def lora(model, seed):
    return node("LoraLoaderModelOnly", model=(model, 0), lora_name=f"{seed}.safetensors", strength_model=1.0)


def accelerated_behind_a_lora(name, seed=1):
    return {
        "loader": prompts.unet_loader(name),
        "lora": lora("loader", seed),
        "fast": node("AnvilAccelerate", model=("lora", 0), on_unsupported="error"),  # even where they are slower
    }


def assert_all_on_engines(outcome):
    assert outcome.records["fast"]["pytorch_share"] == 0


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (("--cpu",), "sd15"),
        pytest.param(("--cpu",), "flux", marks=pytest.mark.full),
        pytest.param((), "sd15", marks=pytest.mark.gpu),
        *(pytest.param((), kind, marks=[pytest.mark.gpu, pytest.mark.full_on_gpu]) for kind in ("sdxl", "flux")),
    ],
)
@pytest.mark.longest
def test_export_then_load_then_sample(comfyui, tmp_path, flags, kind):
    name, tolerance = install(tmp_path, kind)
    loader = {"loader": prompts.unet_loader(name)}
    environment = {"ANVIL_ATTENTION": "pytorch"} if kind == "flux" else {}
    with running_server(tmp_path, flags, environment=environment) as server:
        assert ("DynamicVRAM support detected and enabled" in server.log()) == (not flags)
        # PyTorch samples with a LoRA first, which the export must not pick up.
        with_loras = [picture(server, {**loader, "model": lora("loader", seed)})[0] for seed in (1, 2)]
        graph = {**prompts.export(name, SIDE, SIDE), "model": node("AnvilLoad", engine_name=("export", 1))}
        actual, outcome = picture(server, graph, tokens=(154, 231))
        assert relative_error(actual, picture(server, loader, "loader", tokens=(154, 231))[0]) < tolerance
        assert len(outcome.progress["export"]) > 3 and "error against PyTorch" in outcome.texts["export"][-1]
        (engine_name,) = outcome.outputs["export"]["text"]
        bundle = open_bundle(tmp_path / "models" / "tensorrt" / engine_name)
        assert bundle.manifest.built_with.backend == ("onnxruntime" if flags else "tensorrt_rtx")
        assert not environment or "attention" in [step.op for step in program_in(bundle.section("plan")).steps]
        listed = server.request("/object_info/AnvilLoad")["AnvilLoad"]["input"]["required"]["engine_name"][1]["options"]
        assert listed == [engine_name]

        server.request("/free", {"unload_models": True})
        graph = {"engine": node("AnvilLoad", engine_name=engine_name), "a": lora("engine", 1), "b": lora("engine", 2)}
        graph.update(prompts.sampling("a", SIDE, SIDE))
        graph["sampler_b"] = node("KSampler", **{**graph["sampler"]["inputs"], "model": ("b", 0)})
        graph["save_b"] = node("SaveLatent", samples=("sampler_b", 0), filename_prefix="b")
        outcome = server.run(graph)
        for output, expected in zip(("save", "save_b"), with_loras, strict=True):
            assert relative_error(server.latent(outcome, output), expected) < tolerance
        assert_differs(*with_loras)
        assert "patched weights reached the engine" in outcome.texts["engine"][-1]

        outcome = server.attempt({"engine": graph["engine"], **prompts.sampling("engine", 512, SIDE)})
        assert outcome.status == "error" and "max_width = 512" in outcome.error
        with pytest.raises(RuntimeError, match=r"'absent\.bundle' not in"):
            picture(server, {"model": node("AnvilLoad", engine_name="absent.bundle")})


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (("--cpu",), "wan"),
        *(pytest.param((), kind, marks=pytest.mark.gpu) for kind in ("sd15", "flux")),
        *(pytest.param((), kind, marks=[pytest.mark.gpu, pytest.mark.full_on_gpu]) for kind in ("sdxl", "wan")),
    ],
)
@pytest.mark.longest
def test_both_routes_with_a_lora_and_nothing_set(comfyui, tmp_path, flags, kind):
    (name, tolerance), frames = install(tmp_path, kind), 9 if kind == "wan" else 1
    graph = {**accelerated_behind_a_lora(name), **prompts.export(name, SIDE, SIDE, frames=frames)}
    graph |= {"engine": node("AnvilLoad", engine_name=("export", 1)), "refitted": lora("engine", 1)}

    def run(model):
        outcome = server.run(graph | prompts.with_frames(prompts.sampling(model, SIDE, SIDE), frames))
        return server.latent(outcome), outcome

    with running_server(tmp_path, flags) as server:
        (plain, _), (expected, _), (refitted, _), (fast, outcome) = map(run, ("loader", "lora", "refitted", "fast"))
    assert_differs(plain, expected)
    assert_all_on_engines(outcome)
    assert 0 < relative_error(fast, expected) < tolerance and 0 < relative_error(refitted, expected) < tolerance


@pytest.mark.parametrize("flags", [("--cpu",), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.full
@pytest.mark.longest
def test_accelerate_behind_a_lora_in_two_servers_that_share_a_cache(comfyui, tmp_path, flags, empty_cache):
    for base in ("first", "second"):
        name, tolerance = install(tmp_path / base, "sd15")

    graph = functools.partial(accelerated_behind_a_lora, name)

    with running_server(tmp_path / "first", flags) as server:
        with running_server(tmp_path / "second", flags) as second, ThreadPoolExecutor() as pool:
            outcomes = list(pool.map(lambda each: picture(each, graph(1), "fast")[1], (server, second)))
        for outcome in outcomes:
            assert_all_on_engines(outcome)
        assert "Building" in server.log() + second.log() and "damaged" not in server.log() + second.log()

        pictures = []
        for seed in (2, 1):
            actual, outcome = picture(server, graph(seed), "fast", seed=5)
            assert_all_on_engines(outcome)
            pictures.append(picture(server, graph(seed), "lora", seed=5)[0])
            assert relative_error(actual, pictures[-1]) < tolerance
            server.request("/free", {"unload_models": True})
        assert_differs(*pictures)
        assert "pin_count" not in server.log()  # dynamic VRAM's warning

        def with_pag(model):
            return {**graph(1), "pag": node("PerturbedAttentionGuidance", model=(model, 0), scale=3.0)}

        actual, outcome = picture(server, with_pag("fast"), "pag")
        assert relative_error(actual, picture(server, with_pag("lora"), "pag")[0]) < tolerance
        assert outcome.records["fast"]["state"] == "partial" and "In PyTorch: " in outcome.texts["fast"][-1]


@pytest.mark.parametrize("flags", [("--cpu",), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.full
def test_accelerate_follows_pytorch_when_weights_and_layers_are_changed_directly(comfyui, tmp_path, flags):
    name, tolerance = install(tmp_path, "sd15")
    weights = random_checkpoint("sd15")
    weights["out.0.bias"] += 2  # so that its removal shows
    save(weights, tmp_path / "models" / "diffusion_models" / name)
    (tmp_path / "custom_nodes").mkdir()
    shutil.copy(meddling_node.__file__, tmp_path / "custom_nodes")
    graph = {
        "loader": prompts.unet_loader(name),
        "fast": node("AnvilAccelerate", model=("loader", 0), on_unsupported="error"),
    }

    def meddled(source, change):
        return picture(server, {**graph, "model": node("Meddle", model=(source, 0), change=change)})[0]

    with running_server(tmp_path, flags) as server:
        untouched, _ = picture(server, graph, "loader")
        for change in meddling_node.CHANGES:
            expected = meddled("loader", change)
            assert relative_error(meddled("fast", change), expected) < tolerance, change
            # Under dynamic VRAM, PyTorch itself does not see a change to a weight that is in the pages.
            if flags or change not in ("added bias", "replaced large weight"):
                assert_differs(expected, untouched)
        actual, outcome = picture(server, graph, "fast")
        assert relative_error(actual, untouched) < tolerance
        assert_all_on_engines(outcome)


@pytest.mark.parametrize(
    ("flags", "full_size"),
    [(("--cpu",), False), *(pytest.param((), full_size, marks=pytest.mark.gpu) for full_size in (False, True))],
    ids=["cpu", "gpu", "gpu-full-size"],
)
@pytest.mark.full
def test_accelerate_keeps_its_lora_when_the_models_vram_is_taken_away(comfyui, tmp_path, flags, full_size):
    name, tolerance = install(tmp_path, "sd15")
    if full_size:  # the narrow network fits in one page, so it is never half in VRAM
        save(random_checkpoint("sd15", full_size=True), tmp_path / "models" / "diffusion_models" / name)
        adapter = kohya("sd15", full_size=True) | norm_diffs("sd15", full_size=True)
        save(adapter, tmp_path / "models" / "loras" / "1.safetensors")
    (tmp_path / "custom_nodes").mkdir()
    shutil.copy(evicting_node.__file__, tmp_path / "custom_nodes")
    graph = accelerated_behind_a_lora(name)
    cases = [("offload_half", 1)]  # the event, and the calls before it
    if not flags:
        cases += [("evict", 0), ("evict", 1), ("evict_and_allow_back", 2), ("evict_and_allow_back", 3)]

    with running_server(tmp_path, flags) as server:
        assert ("DynamicVRAM support detected and enabled" in server.log()) == (not flags)
        expected, _ = picture(server, graph, "lora")
        assert_differs(expected, picture(server, graph, "loader")[0])
        for event, after_calls in cases:
            evicting = node("Evict", model=("fast", 0), event=event, after_calls=after_calls)
            actual, outcome = picture(server, {**graph, "model": evicting})
            assert relative_error(actual, expected) < tolerance, event
            assert_all_on_engines(outcome)

        if flags:  # only dynamic VRAM takes its weights back by itself
            server.request("/free", {"unload_models": True})
        actual, outcome = picture(server, graph, "fast")
        assert relative_error(actual, expected) < tolerance
        assert_all_on_engines(outcome)


@pytest.mark.gpu
@pytest.mark.full
def test_accelerate_runs_on_engines_if_dynamic_vram_has_no_room_for_the_weights(comfyui, tmp_path):
    name, tolerance = install(tmp_path, "sd15")
    graph, all_vram = accelerated_behind_a_lora(name), torch.cuda.mem_get_info()[1] / 2**30
    with running_server(tmp_path, ["--reserve-vram", str(all_vram + 1)]) as server:
        assert "DynamicVRAM support detected and enabled" in server.log()
        actual, outcome = picture(server, graph, "fast")
        assert_all_on_engines(outcome)
        assert relative_error(actual, picture(server, graph, "lora")[0]) < tolerance
        assert_differs(actual, picture(server, graph, "loader")[0])


def test_the_cancel_button_stops_an_export_and_a_deleted_or_damaged_engine_is_made_again(
    comfyui, tmp_path, empty_cache
):
    name, _ = install(tmp_path, "sdxl")
    with running_server(tmp_path, ["--cpu"]) as server:
        outcome = server.attempt(prompts.export(name, SIDE, SIDE), lambda *_: server.request("/interrupt", {}))
        assert outcome.status == "interrupted" and not list(tmp_path.rglob("*.bundle"))
        (engine_name,) = server.run(prompts.export(name, SIDE, SIDE)).outputs["export"]["text"]
        path = tmp_path / "models" / "tensorrt" / engine_name
        for lose in (Path.unlink, zero_a_block):
            lose(path)
            assert server.run(prompts.export(name, SIDE, SIDE)).outputs["export"]["text"] == [engine_name]
            assert open_bundle(path).section("plan")


@pytest.mark.full
@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_the_demo(with_checkpoint):
    command = [sys.executable, PACK / "run.py", "--no-setup", "demo", "--size", str(SIDE), "--steps", "2"]
    command += ["--checkpoint", checkpoint("flux")] if with_checkpoint else []
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"(?s)Backend: +\w.*Error against PyTorch: \d.*PyTorch: +\d.*Engine: +\d", output)
    assert ("small sd15 with random weights" in output) != with_checkpoint


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.longest
@pytest.mark.parametrize("flags", [("--novram", "--use-split-cross-attention"), ("--gpu-only",)], ids=" ".join)
def test_export_and_load_in_other_vram_modes(comfyui, tmp_path, flags):
    name, tolerance = install(tmp_path, "sd15")
    with running_server(tmp_path, flags) as server:
        graph = {**prompts.export(name, SIDE, SIDE), "model": node("AnvilLoad", engine_name=("export", 1))}
        expected, _ = picture(server, {"model": prompts.unet_loader(name)})
        assert relative_error(picture(server, graph)[0], expected) < tolerance
