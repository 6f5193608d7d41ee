"""`trt-anvil bench` on narrow models. No test here judges a speed."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from xml.etree import ElementTree

import comfy.model_detection
import psutil
import pytest
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import weight_shapes
from comfyui_tensorrt_anvil.benchmarks.sampler.entries import (
    ENGINES,
    KERNEL_KINDS,
    PARTS,
    SUBJECTS,
    VARIANTS,
    Settings,
)
from comfyui_tensorrt_anvil.benchmarks.sampler.results import Results
from comfyui_tensorrt_anvil.benchmarks.sampler.run import ram_of
from comfyui_tensorrt_anvil.benchmarks.sampler.turns import alone
from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS
from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.runtime.errors import AnvilError

from support import SIDE, TOLERANCE, accelerate, assert_differs, checkpoint, engine, load, prompt, run_node
from support.command import trt_anvil

BRIEF = ("--steps", 2, "--runs", 1, "--calls", 2)
GPU = {"gpu": "A GPU", "driver": "1", "cpu": "A CPU", "system": "Linux", "versions": {"PyTorch": "2"}}


def bench(folder, *arguments):
    status, result = trt_anvil("bench", *BRIEF, "--output", folder / "results", *arguments, "--json")
    assert result["ok"] == (status == 0)
    return result


def figures_of(result, name):
    assert result["ok"], result["error"]
    return result["models"][name]["variants"]


def bars(folder):
    """Their lengths. The first rectangle is the background."""
    _, *rectangles = ElementTree.parse(folder / "chart.svg").findall("{*}rect")
    return [float(rectangle.get("width")) for rectangle in rectangles]


def made_up_results(folder, calls, machine=GPU):
    results = Results(folder, machine, Settings())
    results.enter("sdxl", SUBJECTS["sdxl"])
    for variant, seconds in calls.items():
        results.record("sdxl", variant, "steady", {"call_seconds": seconds})
    return results


def verdicts(results):
    return {target["what"]: (round(target["value"], 3), target["met"]) for target in results.data["targets"]}


def test_ratios_and_verdicts_come_only_from_what_was_measured(tmp_path):
    calls = {"pytorch": 0.1, "compile_graph": 0.044, "load": 0.04, "accelerate": 0.05}
    results = made_up_results(tmp_path, calls)
    results.record("sdxl", "load_range", "steady", {"failed": "It broke."})
    results.record("sdxl", "load", "warm", {"seconds": 17.0})
    assert verdicts(results) == {
        "AnvilLoad: speed against torch.compile in a CUDA graph": (1.1, True),
        "AnvilLoad: speed against ComfyUI": (2.5, True),
        "AnvilAccelerate: speed against torch.compile in a CUDA graph": (0.88, False),
        "AnvilAccelerate: speed against ComfyUI": (2.0, True),
        "AnvilAccelerate against AnvilLoad: time of a call": (1.25, False),
    }
    table = (tmp_path / "table.md").read_text()
    assert table.count("**missed**") == 2 and "**steady failed.** It broke." in table
    assert [length / bars(tmp_path)[0] for length in bars(tmp_path)] == pytest.approx([1, 2.273, 2.5, 2], abs=0.01)

    results.record("sdxl", "pytorch", "warm", {"seconds": 5.0})
    results.record("sdxl", "load", "host", {"seconds": 0.0002, "synchronisations": 0, "waits": 1})
    expected = {
        "AnvilLoad: warm start, beyond ComfyUI's": (12.0, False),
        "AnvilLoad: host time in a call": (0.2, True),
    }
    assert verdicts(results).items() >= expected.items()
    on_cpu = made_up_results(tmp_path / "cpu", calls, {**GPU, "gpu": None})
    assert {met for _, met in verdicts(on_cpu).values()} == {None}


def test_vram_is_judged_against_comfyuis_and_for_flux_in_fp8(tmp_path):
    results = Results(tmp_path, GPU, Settings(precision="fp8"))
    results.enter("flux", SUBJECTS["flux"])
    for variant, gigabytes in (("pytorch", 25), ("load", 15), ("accelerate", 30)):
        results.record("flux", variant, "steady", {"peak_vram_bytes": gigabytes * 10**9})
    assert verdicts(results) == {
        "AnvilAccelerate: peak VRAM against ComfyUI": (1.2, False),
        "AnvilLoad: peak VRAM in FP8": (15, True),
        "AnvilAccelerate: peak VRAM in FP8": (30, False),
    }


def test_errors_are_found_whichever_variant_comes_first(tmp_path):
    results = made_up_results(tmp_path, {})
    for variant, value in (("load", 1.25), ("pytorch", 1.0)):
        results.keep_outputs("sdxl", variant, {"latent": torch.full((4,), value), "call": torch.ones(4)})
        results.record("sdxl", variant, "steady", {})
    assert verdicts(results) == {"AnvilLoad: error of the latent": (0.25, False)}


def test_results_go_on_only_with_the_same_machine_and_settings(tmp_path):
    made_up_results(tmp_path, {"load": 0.04}).record("sdxl", "load", "cold", {"failed": "It broke."})
    saved = (tmp_path / "results.json").read_text()
    results = Results(tmp_path, GPU, Settings())
    assert [results.has("sdxl", "load", part) for part in PARTS] == [False, False, True, False]
    results.forget("sdxl", "load", ["steady"])
    assert not results.has("sdxl", "load", "steady")
    with pytest.raises(AnvilError, match="width = 1024, not 512"):
        results.enter("sdxl", SUBJECTS["sd15"])
    with pytest.raises(AnvilError, match="PyTorch = 2, not 3; steps = 20, not 4"):
        Results(tmp_path, {**GPU, "versions": {"PyTorch": "3"}}, Settings(steps=4))
    assert (tmp_path / "results.json").read_text() == saved
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(AnvilError, match="holds no results"):
        Results(tmp_path, GPU, Settings())


def test_it_refuses_before_any_work(tmp_path):
    assert "There is no file" in bench(tmp_path, "--cpu", "--checkpoint", tmp_path / "absent")["error"]
    assert "cannot change a checkpoint" in bench(tmp_path, "--narrow", "--checkpoint", __file__)["error"]
    assert "There is no backend" in bench(tmp_path, "--cpu", "--backend", "other")["error"]
    assert "Only an engine" in bench(tmp_path, "--contenders", "pytorch", "--parts", "host")["error"]
    assert "times a GPU" in bench(tmp_path, "--cpu", "--parts", "kernels")["error"]
    assert torch.cuda.is_available() or "finds no NVIDIA GPU" in bench(tmp_path)["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.full) for kind in SUBJECTS])
def test_comfyui_recognises_each_full_size_model(comfyui, kind):
    shapes = weight_shapes(kind, full_size=True)
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    config = comfy.model_detection.model_config_from_unet(weights, "")
    assert type(config).__name__ == MODELS[kind].config_class
    network = config.get_model({}, device=torch.device("meta")).diffusion_model
    assert {name: weight.shape for name, weight in network.state_dict().items()} == shapes


def probed(probe, model):
    latent = run_node("EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1)
    with torch.inference_mode():
        return probe().execute(model, prompt(model, 1), prompt(model, 2), latent, cfg=2.0, calls=2)


@pytest.mark.parametrize("route", ["load", pytest.param("accelerate", marks=pytest.mark.full)])
def test_the_host_probe_separates_the_engine_and_refuses_pytorch(backend, route):
    from comfyui_tensorrt_anvil.benchmarks.sampler.probes import TimeHost

    model = load("sd15")
    fast = engine("sd15", backend) if route == "load" else accelerate(model, backend, on_unsupported="error")
    readings = probed(TimeHost, fast)["ui"]
    assert all(0 < part < whole for part, whole in zip(readings["engine_seconds"], readings["seconds"], strict=True))
    if model.load_device.type == "cuda":
        # To see that the result is finite. Accelerate does that after its engines have returned.
        assert (readings["synchronisations"], readings["waits"]) == ([1], [int(route == "load")])
    with pytest.raises(RuntimeError, match="No engine ran"):
        probed(TimeHost, model)


@pytest.mark.gpu
def test_the_kernel_probe_finds_each_kind_in_pytorch_and_in_an_engine(comfyui):
    from comfyui_tensorrt_anvil.benchmarks.sampler.probes import TimeKernels

    for model in (load("sd15"), engine("sd15", "tensorrt_rtx")):
        readings = probed(TimeKernels, model)["ui"]
        assert all(readings[kind][0] > 0 for kind in KERNEL_KINDS)


def test_kernels_are_told_apart_and_listed(comfyui, tmp_path):
    from comfyui_tensorrt_anvil.benchmarks.sampler.probes.kernels import kind_of

    names = (
        "cudnn_generated_fort_native_sm90_matMul_pointwise",
        "_gemm_mha_v2",
        "sm90_xmma_fprop_implicit_gemm_f16f16",
        "triton_poi_fused__scaled_dot_product_flash_attention_convolution",
    )
    assert tuple(map(kind_of, names)) == KERNEL_KINDS
    made_up_results(tmp_path, {}).record("sdxl", "load", "kernels", dict.fromkeys(KERNEL_KINDS, 0.002))
    assert "in ms: matmuls 2.0, attention 2.0, convolutions 2.0, rest 2.0." in (tmp_path / "table.md").read_text()


def test_a_run_that_is_measured_once_and_then_kept(comfyui, tmp_path):
    arguments = ("--cpu", "--narrow", "--models", "sd15", "--variants", "pytorch", "--parts", "cold", "steady")
    first = bench(tmp_path, *arguments)
    (figures,) = figures_of(first, "sd15").values()
    assert list(figures) == ["cold", "steady"] and figures["steady"]["peak_vram_bytes"] is None
    assert min(figures["cold"]["seconds"], figures["steady"]["call_seconds"], figures["steady"]["sampler_seconds"]) > 0
    assert json.loads((tmp_path / "results" / "results.json").read_text())["models"] == first["models"]
    assert bench(tmp_path, *arguments) == first and len(bars(tmp_path / "results")) == 1


@pytest.mark.full
@pytest.mark.parametrize("flags", [("--cpu",), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_every_variant_and_part(comfyui, tmp_path, flags):
    found = figures_of(bench(tmp_path, *flags, "--narrow", "--models", "sd15"), "sd15")
    assert {variant: tuple(parts) for variant, parts in found.items()} == {
        variant: PARTS if variant in ENGINES else PARTS[:3] for variant in VARIANTS
    }
    tolerance = TOLERANCE[load("sd15").model_dtype()]
    for variant in list(VARIANTS)[1:]:
        steady = found[variant]["steady"]
        assert 0 < steady["latent_error"] < tolerance and 0 < steady["call_error"] < tolerance
        assert steady["peak_vram_bytes"] is None if flags else steady["peak_vram_bytes"] > 0
    assert all(0 < found[each]["host"]["seconds_outside_engine"] < found[each]["host"]["seconds"] for each in ENGINES)
    export = found["load"]["cold"]["export"]
    assert export["peak_ram_bytes"] > export["idle_ram_bytes"] and "export" not in found["load"]["warm"]
    assert len(bars(tmp_path / "results")) == 5


@pytest.mark.full
@pytest.mark.parametrize("kind", ["sdxl", "sd35_medium", "anima", "flux", "wan"])
def test_every_model(comfyui, tmp_path, monkeypatch, kind):
    # The peer's buffers are under test here, and compiling takes minutes.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    variants = ("--variants", "compile_graph", "load", "pytorch")
    found = figures_of(bench(tmp_path, "--cpu", "--narrow", "--models", kind, "--parts", "steady", *variants), kind)
    assert 0 < found["load"]["steady"]["latent_error"] < TOLERANCE[torch.float32]
    assert found["compile_graph"]["steady"]["latent_error"] < TOLERANCE[torch.float32]


@pytest.mark.full
def test_a_checkpoint_and_a_variant_that_fails(comfyui, tmp_path):
    file = checkpoint("sd15")
    settings = ("--cpu", "--checkpoint", file, "--width", SIDE, "--height", SIDE, "--parts", "cold")
    result = bench(tmp_path, *settings, "--variants", "load", "pytorch", "--backend", "tensorrt")
    found = result["models"][file.name]["variants"]
    assert "needs an NVIDIA GPU" in result["error"] and found["pytorch"]["cold"]["seconds"] > 0
    assert "Traceback" in (tmp_path / "results" / f"{file.name}-load.log").read_text(errors="replace")


@pytest.mark.full
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_a_run_that_is_stopped_leaves_no_server_and_goes_on(comfyui, tmp_path):
    arguments = ("--cpu", "--narrow", "--models", "sd15", "--variants", "load", "--parts", "cold", "warm")
    arguments += ("--folder", tmp_path / "work")
    command = [sys.executable, PACK / "run.py", "trt-anvil", "bench", *BRIEF, "--output", tmp_path / "results"]
    with subprocess.Popen(list(map(str, (*command, *arguments))), stderr=subprocess.PIPE, text=True) as process:
        assert any("measuring warm" in line for line in process.stderr)
        servers = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait() == 130 and not any(server.is_running() for server in servers)
    (before,) = json.loads((tmp_path / "results" / "results.json").read_text())["models"]["sd15"]["variants"].values()
    (bundle,) = (tmp_path / "work").rglob("*.bundle")
    written = bundle.stat().st_mtime_ns
    after = figures_of(bench(tmp_path, *arguments), "sd15")["load"]
    assert (list(before), list(after)) == (["cold"], ["cold", "warm"]) and after["cold"] == before["cold"]
    again = figures_of(bench(tmp_path, *arguments, "--parts", "warm", "--again"), "sd15")["load"]
    assert again["cold"] == before["cold"] and again["warm"] != after["warm"] and bundle.stat().st_mtime_ns == written


def test_a_timed_process_runs_alone_and_the_others_go_on_afterwards():
    with contextlib.ExitStack() as stack:
        timed, other = (psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) for _ in range(2))
        for process in (timed, other):
            stack.enter_context(process)
            stack.callback(process.kill)

        def settles(stopped):
            deadline = time.monotonic() + 30
            while (other.status() == psutil.STATUS_STOPPED) != stopped and time.monotonic() < deadline:
                time.sleep(0.01)
            return (other.status() == psutil.STATUS_STOPPED) == stopped

        with pytest.raises(KeyError), alone(timed.pid):
            assert settles(stopped=True) and timed.status() != psutil.STATUS_STOPPED
            raise KeyError
        assert settles(stopped=False)


def test_a_servers_ram_includes_the_processes_that_it_starts():
    worker = "held = b'x' * 2 * 10**8; print(flush=True); input()"
    command = [sys.executable, "-c", f"import subprocess, sys; subprocess.call([sys.executable, '-c', {worker!r}])"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        ram = ram_of(server.pid)
        server.communicate(b"\n")
    assert ram > 2 * 10**8


@pytest.mark.full
def test_the_benchmark_of_sizes_compares_each_picture_and_its_controlnet_and_pag_count(tmp_path):
    command = [sys.executable, PACK / "run.py", "--no-setup", "bench-sizes", "--narrow", "--folder", tmp_path]
    pictures = ["64", "64+control", "64+pag"]
    output = subprocess.run([*command, *pictures], capture_output=True, text=True, check=True).stdout
    errors = {line.split()[0]: float(line.split()[-1]) for line in output.splitlines() if " GB" in line}
    assert list(errors) == pictures and max(errors.values()) < TOLERANCE[torch.float16]
    files = sorted((tmp_path / "output").rglob("*.latent"))[-14::5]  # the second of five samplers each
    plain, controlled, _ = (safetensors.torch.load_file(file)["latent_tensor"] for file in files)
    assert_differs(plain, controlled)
    shares = re.findall(r"(\d+)% of the blocks' work", (tmp_path / "server.log").read_text(encoding="utf-8"))
    assert [each == "100" for each in shares] == [True] * 10 + [False] * 5


@pytest.mark.full
def test_variants_get_ready_side_by_side(tmp_path):
    chosen = ("--cpu", "--narrow", "--models", "sd15", "--variants", "pytorch", "load", "--jobs", 2)
    assert "a first image needs the machine to itself" in bench(tmp_path, *chosen)["error"]
    figures = figures_of(bench(tmp_path, *chosen, "--parts", "steady", "host"), "sd15")
    assert figures["load"]["steady"]["latent_error"] < TOLERANCE[torch.float32] and figures["load"]["host"]["seconds"]
