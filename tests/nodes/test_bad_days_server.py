"""The bad days that take whole ComfyUI processes."""

import os
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.vram import VramMeter, listed_vram
from comfyui_tensorrt_anvil.export.validate import relative_error

from support import RANGED, SIDE, assert_differs, checkpoint
from support.adapters import convolutions, kohya
from support.tiny import tiny_vae

MB = 2**20
SIZES = [(64, 64), (128, 96), (72, 136), (160, 128)]
LORAS = 5  # the first is none


@pytest.fixture
def base(comfyui, tmp_path):
    models = tmp_path / "base" / "models"
    (models / "diffusion_models").mkdir(parents=True)
    for seed in (0, 1):
        shutil.copyfile(checkpoint("sd15", seed), models / "diffusion_models" / f"{seed}.safetensors")
    save(tiny_vae().get_sd(), models / "vae" / "vae.safetensors")
    return models.parent


def exports():
    vae = node("AnvilExportVAE", vae=("vae", 0), filename_prefix="anvil", target="decoder")
    return {
        "model": prompts.export("0.safetensors", SIDE, SIDE),
        "vae": {"vae": node("VAELoader", vae_name="vae.safetensors"), "export": vae},
    }


def engine_files(base):
    return sorted(path.name for path in (base / "models" / "tensorrt").iterdir())


@pytest.mark.full
def test_a_second_comfyui_finishes_the_export_of_one_that_is_killed_and_two_build_once(base, empty_cache):
    with running_server(base, ["--cpu"]) as first, running_server(base, ["--cpu"], installs_pack=False) as second:
        with ThreadPoolExecutor() as pool:
            outcomes = list(pool.map(lambda server: server.run(exports()["vae"]), (first, second)))
        (vae_name,) = {outcome.outputs["export"]["text"][0] for outcome in outcomes}
        assert sum("nothing was built" in " ".join(each.texts.get("export", ())) for each in outcomes) == 1

        with pytest.raises((RuntimeError, aiohttp.ClientError), match=r"ComfyUI stopped|onnection"):
            first.attempt(exports()["model"], lambda _, step: step > 20 and first.process.kill())
        assert engine_files(base) == [vae_name]
        (name,) = second.run(exports()["model"]).outputs["export"]["text"]
        assert engine_files(base) == sorted([name, vae_name])

        with running_server(base, ["--cpu"], installs_pack=False) as third, ThreadPoolExecutor() as pool:
            other = prompts.export("1.safetensors", SIDE, SIDE)
            outcomes = list(pool.map(lambda server: server.run(other), (second, third)))
            (other_name,) = {outcome.outputs["export"]["text"][0] for outcome in outcomes}
            assert sum("nothing was built" in " ".join(each.texts["export"]) for each in outcomes) == 1
        assert engine_files(base) == sorted([name, other_name, vae_name])

        graph = {"loader": prompts.unet_loader("0.safetensors"), "engine": node("AnvilLoad", engine_name=name)}
        fast, plain = (second.latent(second.run(graph | prompts.sampling(each, SIDE, SIDE))) for each in graph)
        assert 0 < relative_error(fast, plain) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("flags", [["--cpu"], pytest.param([], marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_200_prompts_that_change_size_lora_and_engine_leave_memory_flat(base, flags):
    for seed in range(1, LORAS):
        save(kohya("sd15", seed) | convolutions("sd15", seed), base / "models" / "loras" / f"{seed}.safetensors")
    # The default cache keeps every prompt's outputs for as long as there is RAM, and glibc keeps freed blocks.
    returning = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    meter, ranged = VramMeter(), {**RANGED, "controlnet": False}
    with running_server(base, [*flags, "--cache-classic"], environment=returning) as server:
        if not flags and "PYTEST_XDIST_WORKER" in os.environ and listed_vram(server.process.pid) is None:
            pytest.skip("this driver does not tell processes' VRAM apart, so run this one with -n 0")
        sources = [
            {"loader": prompts.unet_loader("0.safetensors"), "fast": node("AnvilAccelerate", model=("loader", 0))}
        ]
        sources[0]["fast"]["inputs"]["on_unsupported"] = "error"
        for seed in (0, 1):
            (name,) = server.run(prompts.export(f"{seed}.safetensors", SIDE, SIDE, **ranged)).outputs["export"]["text"]
            sources.append({"fast": node("AnvilLoad", engine_name=name)})
        ram, vram, latents = [], [], []
        for index in range(200):
            graph, seed = dict(sources[index // len(SIZES) % len(sources)]), index % LORAS
            if seed:
                settings = {"lora_name": f"{seed}.safetensors", "strength_model": 1.0}
                graph["lora"] = node("LoraLoaderModelOnly", model=("fast", 0), **settings)
            sampling = prompts.sampling("lora" if seed else "fast", *SIZES[index % len(SIZES)], steps=2)
            latents.append(server.latent(server.run(graph | sampling)))
            ram.append(_resident_bytes(server))
            vram.append(meter.read(server.process.pid))

    cycle = len(sources) * len(SIZES) * LORAS
    assert all(relative_error(again, first) < 0.01 for first, again in zip(latents, latents[cycle:], strict=False))
    assert_differs(latents[0], latents[len(sources) * len(SIZES)])
    # The first cycle fills caches. The second and the last are 80 prompts apart, so this allows 0.2 MB for each.
    for readings in (ram,) if flags else (vram, ram):
        print("MB, by 20 prompts:", [round(statistics.mean(readings[i : i + 20]) / MB) for i in range(0, 200, 20)])
        assert statistics.mean(readings[-cycle:]) - statistics.mean(readings[cycle : 2 * cycle]) < 16 * MB


def _resident_bytes(server):
    """On Windows, a virtual environment's python.exe is a launcher that starts the real one."""
    process = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in (process, *process.children()))
