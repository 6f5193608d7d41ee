"""The trt-anvil command, and the summary of a bundle that it shares with the browser."""

import dataclasses
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import folder_paths
import pytest
import torch

from comfyui_tensorrt_anvil import cli
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.cli.comfyui import FOLDER_NAME, PACK
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle, write_bundle
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith
from comfyui_tensorrt_anvil.runtime.errors import BundleError

from support import SIDE, assert_same_picture, checkpoint, export, files_under, load, run_node, unique
from support.command import trt_anvil

CPU = torch.device("cpu")


@pytest.fixture
def bundle(comfyui):
    return folders.engine_path(export(load("sd15"), "onnxruntime"))


def rewritten(bundle, path, **changes):
    """A file with only a manifest, so that nothing can depend on its plan."""
    manifest = dataclasses.replace(open_bundle(bundle).manifest, **changes)
    return write_bundle(path, manifest, {"plan": {"engine": torch.zeros(1)}}).path


def test_a_summary_says_what_the_engine_takes(bundle, tmp_path):
    summary = summarize(rewritten(bundle, tmp_path / "a.bundle"), CPU, folders.cache())
    assert (summary.runs_here, summary.reason) == (True, "")
    expected = {
        "Model": "SD15", "Checkpoint": "sd15-0.safetensors", "Sizes": "128x128", "Batch": "any, 2 in one call",
        "Prompt": "up to 1024 tokens", "LoRA": "yes", "ControlNet": "no", "Precision": "float32",
    }  # fmt: skip
    assert summary.rows.items() >= expected.items()
    assert summary.rows["Built with"].startswith("ONNX Runtime") and float(summary.rows["Error against PyTorch"]) < 1e-4


def test_a_summary_names_both_machines_and_refuses_a_bad_file(bundle, tmp_path):
    elsewhere = BuiltWith("tensorrt", "10.16.1", "NVIDIA GeForce RTX 4090", "Windows")
    summary = summarize(rewritten(bundle, tmp_path / "a.bundle", built_with=elsewhere), CPU, folders.cache())
    assert not summary.runs_here
    assert str(elsewhere) in summary.reason and f"the CPU ({platform.system()})" in summary.reason
    for damaged in ({"weight_mode": "other"}, {"error": "none"}):
        with pytest.raises(BundleError, match=r"b\.bundle"):
            summarize(rewritten(bundle, tmp_path / "b.bundle", **damaged), CPU, folders.cache())


def without_packages(*arguments):
    """With -S, as in a Python that has nothing installed."""
    command = [sys.executable, "-S", "-E", PACK / "run.py", "trt-anvil", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_needs_no_package_and_wrong_usage_exits_with_2():
    assert list(cli.COMMANDS) == ["doctor", "build", "inspect", "bench", "cache", "link"]
    for command in cli.COMMANDS:
        result = without_packages(command, "--help")
        assert result.returncode == 0 and "--json" in result.stdout and "Exit codes" in result.stdout
    for arguments in ((), ("build", "a", "--width", "0"), ("cache", "--trim", "nan"), ("bench", "--models", "none")):
        assert without_packages(*arguments).returncode == 2


def test_the_wrong_python_is_named():
    result = without_packages("inspect", "a.bundle", "--json")
    assert result.returncode == 1 and sys.executable in json.loads(result.stdout)["error"]
    result = without_packages("doctor")
    assert result.returncode == 1 and "Run this with ComfyUI's own Python" in result.stdout
    assert '"onnx-ir>=0.1.12"' in result.stdout and "Traceback" not in result.stderr


def build(*arguments):
    return trt_anvil("build", *arguments, "--cpu", "--base-directory", folder_paths.base_path)


def test_build_writes_an_engine_that_the_loader_runs(comfyui):
    sizes = ("--width", SIDE, "--height", SIDE, "--batch-size", 2, "--filename-prefix", f"{unique('fleet')}/")
    status, result = build(checkpoint("sd15"), *sizes, "--no-lora", "--json")
    (engine,) = result["engines"]
    manifest = open_bundle(Path(engine["file"])).manifest
    assert (status, manifest.weight_mode, manifest.profile.opt[:3]) == (0, "fixed", (2, SIDE, SIDE))
    assert (engine["relative_error"], engine["built_with"]["backend"]) == (manifest.error, "onnxruntime")
    assert_same_picture(run_node("AnvilLoad", engine_name=engine["engine_name"]), load("sd15"))
    written = Path(engine["file"]).stat().st_mtime_ns
    assert build(checkpoint("sd15"), *sizes, "--no-lora") == (0, f"{engine['file']}\n")
    assert Path(engine["file"]).stat().st_mtime_ns == written


def test_build_keeps_a_whole_checkpoints_prediction_type(comfyui, tmp_path):
    weights = {
        name if name in ("v_pred", "ztsnr") else f"model.diffusion_model.{name}": weight
        for name, weight in random_checkpoint("sdxl_v").items()
    }
    sizes = ("--width", SIDE, "--height", SIDE, "--batch-size", 2, "--filename-prefix", f"{unique('whole')}/")
    _, result = build(save(weights, tmp_path / "whole.safetensors"), *sizes, "--json")
    assert_same_picture(run_node("AnvilLoad", engine_name=result["engines"][0]["engine_name"]), load("sdxl_v"))


@pytest.mark.full
def test_build_and_inspect_take_a_vae(comfyui, tmp_path):
    vae = save(random_vae("sd"), tmp_path / "vae.safetensors")
    status, result = build(vae, "--vae", "--filename-prefix", f"{unique('fleet')}/", "--json")
    assert status == 0
    for direction, engine in zip(("encoder", "decoder"), result["engines"], strict=True):
        status, summary = trt_anvil("inspect", engine["file"], "--cpu", "--json")
        assert status == 0 and direction in summary["rows"]["Holds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--tile", "512"), "--tile would have no effect on a model's engine"),
        (("--vae", "--no-lora", "--width", "64"), "--width, --lora would have no effect"),
        (("--vae",), "as a VAE"),
        (("--backend", "other"), "There is no backend 'other'"),
        (("--precision", "bf16"), "cannot compute in bf16"),
        (("--max-width", "512"), "max_width is 512"),
        (("--comfyui", "."), "which is not ComfyUI"),
    ],
)
def test_build_refuses_and_writes_nothing(comfyui, arguments, message):
    prefix = unique("refused")
    status, result = build(checkpoint("sd15"), "--filename-prefix", f"{prefix}/", *arguments, "--json")
    assert (status, result["ok"], files_under(prefix)) == (1, False, []) and message in result["error"]


def test_build_names_a_missing_or_foreign_file_and_a_missing_gpu(comfyui, tmp_path):
    file = tmp_path / "model.safetensors"
    assert f"There is no file {file}" in build(file, "--json")[1]["error"]
    file.write_text("no model")
    assert f"could not load {file}" in build(file, "--json")[1]["error"]
    if not torch.cuda.is_available():
        assert "finds no NVIDIA GPU" in trt_anvil("build", file, "--json")[1]["error"]


def test_inspect_tells_its_three_answers_apart(bundle, tmp_path):
    status, result = trt_anvil("inspect", bundle, "--cpu", "--json")
    assert (status, result["runs_here"], result["rows"]["Model"]) == (0, True, "SD15")
    elsewhere = BuiltWith("tensorrt", "10.16.1", "NVIDIA GeForce RTX 4090", "Windows")
    file = rewritten(bundle, tmp_path / "a.bundle", built_with=elsewhere, source={"name": "a\x1b[2J\nb"})
    status, text = trt_anvil("inspect", file, "--cpu")
    assert status == 3 and f"no. It was built with {elsewhere}" in text and r"a\x1b[2J\nb" in text
    (tmp_path / "old.engine").write_bytes(b"ftrt" + bytes(range(200)))
    assert "an earlier TensorRT pack" in trt_anvil("inspect", tmp_path / "old.engine", "--json")[1]["error"]
    plan = (tmp_path / "old.engine").rename(tmp_path / "vae_decoder_tile_256_21f.rtxplan")
    status, result = trt_anvil("inspect", plan, "--cpu", "--json")
    assert (status, result["rows"]["VAE"]) == (3, "seedvr2") and "not a TensorRT-RTX plan" in result["reason"]
    file.write_bytes(file.read_bytes()[:100])
    for broken in (file, tmp_path / "absent.bundle", tmp_path):
        status, result = trt_anvil("inspect", broken, "--json")
        assert status == 1 and str(broken) in result["error"] and "report this" not in result["error"]


def test_cache_deletes_the_oldest_of_its_own_files_only(empty_cache, monkeypatch):
    monkeypatch.setenv("ANVIL_CACHE_GB", "7")
    assert trt_anvil("cache", "--json")[1]["files"] == []
    empty_cache.mkdir()
    key, users = "0123456789abcdef0123", ["mine.bundle", "notes.graph", "show.live", "sketch.kernels"]
    own = (f"vae-{key}.live", f"{key}.kernels", f"{key}.graph", f"{key}-{key}.live", f"{key}.plan", f"{key}.timings")
    for age, name in enumerate((*own, *users)):
        (empty_cache / name).write_bytes(bytes(10**6))
        os.utime(empty_cache / name, (10**9 - age, 10**9 - age))
    status, text = trt_anvil("cache")
    assert status == 0 and "6.0 MB of 7 GB" in text
    assert re.search(r"(?s)Engines of VAEs\W+1, 1\.0 MB.*From earlier releases\W+2, 2\.0 MB", text)
    _, result = trt_anvil("cache", "--trim", "0.004", "--json")
    assert ([file["name"] for file in result["files"]], result["freed_bytes"]) == (list(own[3::-1]), 2 * 10**6)
    assert trt_anvil("cache", "--clear")[0] == 0
    assert sorted(path.name for path in empty_cache.iterdir()) == users


def test_link_makes_and_removes_a_link_and_nothing_else(tmp_path):
    def link(*arguments):
        return trt_anvil("link", "--base-directory", tmp_path, *arguments, "--json")[1]

    assert "There is no folder" in link()["error"]
    place = tmp_path / "custom_nodes" / FOLDER_NAME
    place.mkdir(parents=True)
    assert "left alone" in link()["error"] and "left alone" in link("--remove")["error"]
    (place / "pyproject.toml").write_bytes((PACK / "pyproject.toml").read_bytes())
    clone = place.rename(place.with_name("clone"))
    assert str(clone) in link()["error"] and not os.path.lexists(place)
    clone = clone.rename(place.with_name("clone.disabled"))
    if os.name != "nt":
        place.symlink_to(clone)
        assert "has the pack already" in link()["error"] and place.resolve() == clone.resolve()
        place.unlink()
    assert [link()["changed"] for _ in range(2)] == [True, False] and place.resolve() == PACK
    assert [link("--remove")["changed"] for _ in range(2)] == [True, False] and not os.path.lexists(place)
