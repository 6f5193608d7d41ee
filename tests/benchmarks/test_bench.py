"""`trt-anvil bench` on narrow models. No test here judges a speed."""

import json
import subprocess
import sys
import time

import comfy.model_detection
import comfy.supported_models
import psutil
import pytest
import torch

from comfyui_tensorrt_anvil import cli
from comfyui_tensorrt_anvil.benchmarks.random_weights import weight_shapes
from comfyui_tensorrt_anvil.benchmarks.schedule import suspended
from comfyui_tensorrt_anvil.benchmarks.stand_ins.models import MODELS
from comfyui_tensorrt_anvil.benchmarks.subjects import COMPILED, SAMPLER, SUBJECTS, USUAL_SUBJECTS

from support import TOLERANCE, checkpoint
from support.command import trt_anvil
from support.networks import quantized_checkpoint

BRIEF = ("--cpu", "--steps", 2, "--runs", 1, "--width", 64, "--height", 64)
EXACT = TOLERANCE[torch.float32]


def bench(folder, *arguments):
    status, result = trt_anvil("bench", *BRIEF, "--output", folder, *arguments, "--json")
    assert result["ok"] == (status == 0)
    return result


def figures_of(result, name):
    assert result["ok"], result["error"]
    return result["models"][name]["variants"]


def test_it_measures_saves_and_goes_on_where_it_was(tmp_path):
    chosen = ("--narrow", "--models", "flux-fp8:pytorch,accelerate", "--jobs", 2, "--contenders", "load")
    figures = figures_of(bench(tmp_path, *chosen), "flux-fp8")
    own, ours = (each["steady"] for each in map(figures.get, ("pytorch", "accelerate")))
    assert len(figures) == 2 and "cold" not in figures["pytorch"]
    assert ours["share"] == 1 and "share" not in own
    assert own["error"] < EXACT and 0 < ours["error"] < TOLERANCE[torch.bfloat16]
    assert 0 < 2 * ours["call_seconds"] < ours["seconds"] and figures["accelerate"]["cold"]["machine_was_busy"]
    assert json.loads((tmp_path / "results.json").read_text())["models"]["flux-fp8"]["variants"] == figures
    assert "| **Flux, fp8, narrow**, 64x64 | ComfyUI as it comes |" in (tmp_path / "table.md").read_text()
    assert figures_of(bench(tmp_path, *chosen), "flux-fp8") == figures
    assert "steps = 2, not 3" in bench(tmp_path, *chosen, "--steps", 3)["error"]
    assert "width = 64, not 96" in bench(tmp_path, *chosen, "--width", 96)["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--checkpoint", "none.safetensors"), "There is no file"),
        (("--checkpoint", __file__, "--narrow"), "cannot change a checkpoint"),
        (("--models", "esrgan", "--variants", "load"), "None of these models has"),
        (("--vram", 8), "needs a GPU"),
        (("--backend", "other"), "other"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_is_written(tmp_path, arguments, message):
    assert message in bench(tmp_path, *arguments)["error"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "wrong"), [("esrgan-int8", "int8"), ("flux-4", "4"), ("flux:load,fast", "fast")])
def test_a_format_or_variant_that_a_model_lacks_is_wrong_usage(tmp_path, capsys, text, wrong):
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, "--models", text)
    assert f"has '{wrong}', where the choices are" in capsys.readouterr().err


def test_without_triton_a_gpu_leaves_the_compiler_out(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    _, result = trt_anvil("bench", "--variants", *COMPILED, "--output", tmp_path, "--json")
    assert "needs Triton" in result["error"]


@pytest.mark.parametrize(
    ("kind", "form", "expected"),
    [("sd15", None, "16"), ("flux", "fp8_scaled", "fp8"), ("flux", "int8_convrot", "int8")],
)
def test_a_checkpoint_is_known_as_a_unet_or_by_its_format(kind, form, expected):
    subject = cli.bench._checkpoint(quantized_checkpoint(kind, form) if form else checkpoint(kind))
    assert (subject.is_unet, subject.formats) == (kind == "sd15", (expected,))


@pytest.mark.parametrize("name", USUAL_SUBJECTS)
def test_comfyui_detects_a_full_width_model_with_its_few_blocks(name):
    subject = SUBJECTS[name]
    if not hasattr(comfy.supported_models, config_class := MODELS[subject.kind].config_class):
        assert name == "h3"
        return
    shapes = weight_shapes(subject.kind, True, **subject.depth)
    # Detection reads the values of this one.
    weights = {key: torch.empty(shape, device="cpu" if len(shape) < 2 else "meta") for key, shape in shapes.items()}
    config = comfy.model_detection.model_config_from_unet(weights, "")
    assert type(config).__name__ == config_class and config.unet_config.items() >= subject.depth.items()
    assert 2 * sum(shape.numel() for shape in shapes.values()) < 6e9


def test_a_worker_and_its_compiler_are_suspended_and_resumed_after_an_error_too():
    command = [sys.executable, "-c", "import subprocess, sys; subprocess.call([sys.executable, '-c', 'input(1)'])"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.read(1)
        *_, compiler = psutil.Process(worker.pid).children(recursive=True)

        def settles(stopped):
            deadline = time.monotonic() + 30
            while (compiler.status() == psutil.STATUS_STOPPED) != stopped and time.monotonic() < deadline:
                time.sleep(0.01)
            return (compiler.status() == psutil.STATUS_STOPPED) == stopped

        with pytest.raises(KeyError), suspended([worker.pid]):
            assert settles(stopped=True)
            raise KeyError
        assert settles(stopped=False)
        worker.communicate(b"\n")


@pytest.mark.full
def test_a_failed_variant_leaves_the_others_and_is_tried_again(tmp_path):
    chosen = ("--narrow", "--models", "sd15", "--jobs", 2, "--precision", "int8", "--variants", "pytorch", "accelerate")
    for _ in range(2):
        result = bench(tmp_path, *chosen)
        figures = result["models"]["sd15"]["variants"]
        assert not result["ok"] and "Traceback" in figures["accelerate"]["steady"]["failed"]
        assert figures["pytorch"]["steady"]["seconds"] and "Failed: " in (tmp_path / "table.md").read_text()
    assert (tmp_path / "logs" / "sd15-accelerate.log").read_text().count("Traceback (most recent call last):\n") == 2


@pytest.mark.full
def test_a_worker_that_takes_too_long_is_ended(tmp_path):
    before = psutil.Process().children(recursive=True)
    result = bench(tmp_path, "--narrow", "--models", "sd15", "--variants", "pytorch", "--timeout", 1)
    assert "Raise --timeout" in result["error"] and psutil.Process().children(recursive=True) == before


@pytest.mark.full
def test_a_checkpoint_cold_and_warm_behind_each_node(tmp_path):
    file, variants = checkpoint("sd15"), ("accelerate", "load", "load_range")
    result = bench(tmp_path, "--checkpoint", file, "--variants", *variants, "--parts", "cold", "warm", "steady")
    for variant in variants:
        figures = figures_of(result, file.name)[variant]
        assert figures.keys() == {"cold", "warm", "steady"} and 0 < figures["steady"]["error"] < EXACT
    cold, warm = (tmp_path / "logs" / f"{file.name}-accelerate.log").read_text().split("'steady'")
    assert "Building engines" in cold and "'warm'" in warm and "Building engines" not in warm


@pytest.mark.full
def test_a_warm_start_alone_fills_the_caches_first(tmp_path):
    result = bench(tmp_path, "--narrow", "--models", "sd15", "--variants", "accelerate", "--parts", "warm")
    _, first, second = (tmp_path / "logs" / "sd15-accelerate.log").read_text().split("('turn',)")
    assert "Building engines" in first and "Building engines" not in second and "'warm'" in second
    assert figures_of(result, "sd15")["accelerate"].keys() == {"warm"}


@pytest.mark.full
def test_a_change_of_lora_and_the_start(tmp_path):
    result = bench(tmp_path, "--narrow", "--models", "sd15", "--variants", "load", "--parts", "lora", "startup")
    assert figures_of(result, "sd15")["load"].keys() == {"lora"} and result["startup"]["seconds"] > 0
    assert "lora key not loaded" not in (tmp_path / "logs" / "sd15-load.log").read_text()


@pytest.mark.full
@pytest.mark.parametrize("name", ["sdxl-fp8", "sdxl-int8"])
def test_a_unet_in_8_bits(tmp_path, name):
    figures = figures_of(bench(tmp_path, "--narrow", "--models", f"{name}:accelerate"), name)["accelerate"]["steady"]
    assert figures["share"] == 1 and figures["error"] < TOLERANCE[torch.bfloat16]
    assert "mixed precision" in (tmp_path / "logs" / f"{name}-accelerate.log").read_text()


@pytest.mark.full
def test_the_peers_compile_and_match(tmp_path):
    result = bench(tmp_path, "--narrow", "--models", "wan-16", "--variants", *COMPILED, "--jobs", 2)
    figures = figures_of(result, "wan-16")
    assert all(0 < figures[variant]["steady"]["error"] < EXACT for variant in COMPILED)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, each in SUBJECTS.items() if each.task != SAMPLER or each.controlnet])
def test_the_rest_of_a_prompt(tmp_path, name):
    result = bench(tmp_path, "--narrow", "--models", name, "--variants", "accelerate", "--on-unsupported", "error")
    (key,) = result["models"]
    figures = figures_of(result, key)["accelerate"]["steady"]
    assert figures["share"] == 1 and 0 < figures["error"] < TOLERANCE[torch.bfloat16]
