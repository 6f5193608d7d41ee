"""Each bad day gets the cause and the next step, loses nothing, and is followed by a prompt that works."""

import contextlib
import gc
import io
import platform
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import comfy.utils
import nodes
import onnxruntime
import pytest
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends import ort as ort_backend
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.bundle.summary import mismatch
from comfyui_tensorrt_anvil.runtime.engine import BuiltWith
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BackendError, BundleError, ShortageError

from support import (
    TOLERANCE,
    accelerate,
    assert_same_picture,
    engine,
    export,
    files_under,
    load,
    restart,
    share,
    unique,
)
from support.limits import disk_full_after, linux_only, posix_only, ram_left, read_only
from support.raw_bundles import content_of, parts_of, with_changes
from support.tiny import (
    MODEL_FILE,
    SIDE,
    VAE_FILE,
    installed,
    latent_of,
    load_decoder,
    load_model,
    picture_of,
    stored_result,
    tiny_model,
    tiny_vae,
)
from support.vaes import accelerate_vae, export_vae, vae_calls

ORT = "onnxruntime"
ELSEWHERE = BuiltWith("tensorrt", "10.16.1", "NVIDIA GeForce RTX 4090", "Windows")


class Kind(NamedTuple):
    file: Path
    export: Callable[[str], str]
    load: Callable[[str], object]
    run: Callable[[object], torch.Tensor]
    result: str

    def assert_works(self, name):
        assert relative_error(self.run(self.load(name)), stored_result(self.result)) < TOLERANCE[torch.float32]

    def placed(self, content):
        return installed(self.file, content=content)


def export_model(prefix, model=None):
    return export(model or tiny_model(), ORT, filename_prefix=prefix, width=SIDE, height=SIDE, batch_size=1)


def export_decoder(prefix):
    return export_vae(tiny_vae(), ORT, prefix, target="decoder")


MODEL = Kind(MODEL_FILE, export_model, load_model, latent_of, "latent")
VAE = Kind(VAE_FILE, export_decoder, lambda name: load_decoder(tiny_vae(), name), picture_of, "picture")


@pytest.fixture(params=[MODEL, VAE], ids=["model", "vae"])
def kind(request, comfyui):
    return request.param


@pytest.fixture
def progress(monkeypatch):
    """What is put in this list is called with each step of a progress bar."""
    listeners = []

    def hook(value, total, preview, node_id=None):
        for listener in listeners:
            listener(value / total)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    return listeners


def length(count):
    return count.to_bytes(8, "little")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: b"", r"it is empty\). Copy it again"),
        (lambda file: file.read_bytes()[:-1], "is damaged.*Copy it again"),
        (lambda file: b"<!DOCTYPE html><title>Sign in</title>", "not an Anvil bundle"),
        (lambda file: safetensors.torch.save({"weight": torch.ones(2)}), "it has no manifest"),
        (lambda file: with_changes(file, {"format": 3}), r"format 3, and this release reads up to 2\. Update"),
        (lambda file: with_changes(file, {"notes": " " * 2**24}), r"its header claims 16\d{6} bytes"),
        (lambda file: length(2**64 - 1) + file.read_bytes()[8:], f"its header claims {2**64 - 1} bytes"),
        (lambda file: length(2**23) + file.read_bytes()[8:], "is damaged"),
        (lambda file: (VAE_FILE if file == MODEL_FILE else MODEL_FILE).read_bytes(), "engine. Load it with Load "),
    ],
    ids=["empty", "cut", "page", "checkpoint", "newer", "huge", "impossible", "beyond_the_end", "other_kind"],
)
def test_a_bad_file_stops_the_load_node_by_name(kind, damage, message):
    name = kind.placed(damage(kind.file))
    with pytest.raises(BundleError, match=f"{re.escape(kind.file.name)} .*{message}"):
        kind.load(name)


def test_a_file_that_is_mended_in_place_works_at_the_next_prompt(kind):
    manifest, tensors = parts_of(kind.file)
    graph = next(name for name in tensors if name.endswith("/graph"))
    name = kind.placed(content_of({**manifest, "identity": unique("cut")}, {**tensors, graph: tensors[graph][:999]}))
    with pytest.raises(BackendError, match=rf"(?s)Could not load .*{re.escape(kind.file.name)}.*export again"):
        kind.run(kind.load(name))
    gc.collect()  # Windows keeps a mapped file from being written
    kind.assert_works(installed(kind.file, name))


def test_another_machines_engine_stops_the_load_node_with_both_sides(kind):
    name = kind.placed(with_changes(kind.file, {"built_with": ELSEWHERE._asdict()}))
    with pytest.raises(
        AnvilError, match=rf"{re.escape(str(ELSEWHERE))}, but this machine.*the CPU \({platform.system()}"
    ):
        kind.load(name)
    with pytest.raises(AnvilError, match=r"auto 1.*a backend that this release lacks"):
        kind.load(kind.placed(with_changes(kind.file, {"built_with/backend": "auto", "built_with/version": "1"})))


@pytest.mark.parametrize("change", [{"version": "11.4.0"}, {"gpu": "NVIDIA L40S"}, {"platform": "Linux"}])
def test_which_differences_between_machines_count(change):
    here = ELSEWHERE._replace(**change)
    assert mismatch(here, here) == ""
    assert f"built with {ELSEWHERE}, but this machine has {here}. Export it again" in mismatch(ELSEWHERE, here)
    assert ('"tensorrt-cu12==10.16.1"' in mismatch(ELSEWHERE, here)) == ("version" in change)
    rtx, ort = ([each._replace(backend=name) for each in (ELSEWHERE, here)] for name in ("tensorrt_rtx", ORT))
    assert bool(mismatch(*rtx)) == ("platform" not in change) and not mismatch(*ort)


@pytest.mark.gpu
@pytest.mark.parametrize("change", [{"version": "0.9"}, {"gpu": "NVIDIA T4"}])
def test_another_gpu_or_version_stops_the_load_node_on_a_gpu(comfyui, change):
    path = folders.engine_path(export(load("sd15"), "tensorrt_rtx"))
    here = open_bundle(path).manifest.built_with
    there = here._replace(**change)
    with pytest.raises(BackendError, match=re.escape(f"{there}, but this machine has {here}")):
        load_model(MODEL.placed(with_changes(path, {"built_with": there._asdict()})))


@pytest.mark.parametrize(
    "name", ["../a", "a/../../b", "..\\a", "/a", "\\\\server\\share\\a", "C:a", "a/.. /b", "a:stream"]
)
def test_a_name_that_leaves_the_folder_is_refused(kind, name):
    for node in (kind.export, kind.load):
        with pytest.raises(AnvilError, match=r"leaves the tensorrt folder\. Use a name"):
            node(name)


def test_a_real_engine_outside_the_folder_is_refused_when_queued(comfyui):
    outside = folders.export_folder().parent / f"{unique('outside')}.bundle"
    installed(MODEL_FILE)
    outside.write_bytes(MODEL_FILE.read_bytes())
    for node, setting in (("AnvilLoad", "engine_name"), ("AnvilLoadVAE", "decoder")):
        inputs = nodes.NODE_CLASS_MAPPINGS[node].define_schema().inputs
        (listed,) = (each.options for each in inputs if each.id == setting)
        assert f"../{outside.name}" not in listed and str(outside) not in listed


@pytest.mark.parametrize("name", ["a" * 300, "a/" * 3000 + "b", "a\0b", "\ud800", "NUL"])
def test_a_name_that_no_file_can_have_is_just_not_found(kind, name):
    with pytest.raises(BundleError, match="There is no engine"):
        kind.load(name)


@pytest.mark.parametrize("prefix", ["con/a", "a\\NUL\\", "Com1.x/a", "aux.v2", "a./b", "a /b", "a*", "a\0", "\ud800"])
def test_a_prefix_that_windows_cannot_store_is_refused_everywhere(kind, prefix):
    with pytest.raises(AnvilError, match=r"filename_prefix .*Windows"):
        kind.export(prefix)


@pytest.mark.parametrize("start", ["a" * 250, "b" * 300 + "/a"], ids=["name", "folder"])
def test_a_path_that_is_too_long_stops_before_the_build(kind, start, progress):
    folder, seen = unique("long"), [0]
    progress.append(seen.append)
    with pytest.raises(ShortageError, match=r"\(\d{3} characters\).*Nothing was built.*shorter path"):
        kind.export(f"{folder}/{start}")
    assert files_under(folder) == [] and max(seen) < 0.05


def test_spaces_other_scripts_and_deep_folders(kind):
    deep = "" if platform.system() == "Windows" else f"{'глубоко ' * 12}x/" * 4
    prefix = f"{unique('мои модели')}/{deep}[模型] é 100%/con 🔥"
    name = kind.export(prefix)
    assert name.startswith(prefix) and name in folders.engine_names((kind.file.suffix,))
    kind.assert_works(name.replace("/", "\\"))


@posix_only
def test_a_disk_that_fills_during_the_write(kind):
    folder = unique("full")
    earlier = folders.engine_path(installed(kind.file, f"{folder}/{kind.file.name}"))
    with pytest.raises(ShortageError, match=r"Could not write .*too large.*Free some space"), disk_full_after(200_000):
        kind.export(f"{folder}/")
    assert list(earlier.parent.iterdir()) == [earlier] and earlier.read_bytes() == kind.file.read_bytes()
    kind.assert_works(kind.export(f"{folder}/"))


@posix_only
def test_a_read_only_folder_with_the_cache_in_it_loads_and_stops_a_new_export_early(kind, progress, monkeypatch):
    prefix, seen = unique("locked") + "/", [0]
    name = kind.export(prefix + "old")
    folder = folders.engine_path(name).parent
    monkeypatch.setenv("ANVIL_CACHE_DIR", str(folder / ".cache"))
    with read_only(folder):
        kind.assert_works(name)
        assert kind.export(prefix + "old") == name
        progress.append(seen.append)
        with pytest.raises(ShortageError, match=r"Permission denied\. Nothing was built\. Make the folder writable"):
            kind.export(prefix + "new")
    assert max(seen) < 0.05 and len(list(folder.iterdir())) == 1


@posix_only
@pytest.mark.full
def test_accelerate_with_a_cache_that_is_read_only_full_or_damaged(comfyui, empty_cache, log):
    fast = accelerate(tiny_model(), ORT, shapes="exact")

    def route():
        restart()
        log.clear()
        assert relative_error(latent_of(fast), stored_result("latent")) < TOLERANCE[torch.float32]
        return share(fast)

    empty_cache.mkdir()
    with read_only(empty_cache):
        assert route() == 1 and re.search("could not cache.*Permission denied", log.text)
    with disk_full_after(20), contextlib.redirect_stderr(io.StringIO()):  # pytest captures the progress bar in a file
        assert route() == 1 and "could not cache" in log.text
    assert {path.suffix for path in empty_cache.iterdir()} <= {".lock"}
    assert route() == 1
    with read_only(empty_cache):
        assert route() == 1 and "Building" not in log.text
    for entry in folders.cache().entries():
        entry.path.write_bytes(entry.path.read_bytes()[: entry.size // 2])
    assert route() == 1 and "Building" in log.text and ".plan is damaged" in log.text


@posix_only
def test_accelerate_vae_with_a_cache_that_is_read_only_full_or_damaged(comfyui, empty_cache, log):
    def builds(fast=None):
        fast = fast or accelerate_vae(tiny_vae(), ORT)
        log.clear()
        assert relative_error(picture_of(fast), stored_result("picture")) < TOLERANCE[torch.float32]
        assert vae_calls(fast, "decoder")[0] == 1
        comfy.model_management.unload_all_models()
        return log.text.count("Building")

    empty_cache.mkdir()
    fast = accelerate_vae(tiny_vae(), ORT)
    for fault, notice in ((read_only(empty_cache), "ANVIL_CACHE_DIR"), (disk_full_after(200_000), "Free some space")):
        with fault:
            assert relative_error(picture_of(fast), stored_result("picture")) < TOLERANCE[torch.float32]
        assert re.search(f"runs in PyTorch. No engine could be built.*{notice}", log.text)
    assert builds(fast) == 1
    with read_only(empty_cache):
        assert builds() == 0
    (path,) = empty_cache.glob("*.live")
    path.write_bytes(path.read_bytes()[:-1])
    assert builds() == 1


def test_vram_that_runs_out_during_a_build_is_explained_and_given_back(kind, progress):
    prefix, held = unique("short") + "/", []

    def allocate(fraction):
        if fraction >= 0.9:  # while the new engine is checked
            activations = torch.ones(1)
            held.append(weakref.ref(activations))
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    progress.append(allocate)
    with pytest.raises(ShortageError, match=r"VRAM ran out while building.*smaller[^(]*$") as raised:
        kind.export(prefix)
    assert raised.value and held[0]() is None and files_under(prefix) == []
    progress.clear()
    kind.assert_works(kind.export(prefix))


@linux_only
def test_ram_that_runs_out_in_a_patch_is_explained_at_export_and_after_load(comfyui):
    name, prefix = installed(MODEL_FILE), unique("short") + "/"
    greedy = [tiny_model(), load_model(name).clone()]
    for model in greedy:
        key = ("diffusion_model.time_embed.0.weight", None, lambda delta: delta + torch.empty(2**32)[0])
        model.add_patches({key: (torch.ones(128, 32),)})
    with ram_left(2**32):
        with pytest.raises(ShortageError, match=r"^RAM ran out while building.*Close other programs"):
            export_model(prefix, greedy[0])
        with pytest.raises(ShortageError, match=r"^RAM ran out while patching unet\.bundle"):
            latent_of(greedy[1])
    assert files_under(prefix) == [] and greedy[1].loaded_size() == 0
    MODEL.assert_works(name)


@pytest.mark.gpu
def test_vram_that_runs_out_during_a_load(comfyui):
    fast = engine("sd15", "tensorrt_rtx")
    comfy.model_management.unload_all_models()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(ShortageError, match=r"VRAM ran out while loading .*\.bundle, of which"):
            comfy.model_management.load_models_gpu([fast])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert fast.loaded_size() == 0
    assert_same_picture(fast, load("sd15"))


def test_a_vae_engine_that_cannot_be_built_leaves_the_prompt_to_pytorch_and_is_not_tried_again(
    comfyui, empty_cache, monkeypatch, log
):
    def refusing(*arguments):
        raise BackendError("FP32 GEMM is not supported.")

    monkeypatch.setattr(OnnxRuntimeBackend, "build", refusing)
    fast = accelerate_vae(tiny_vae(), ORT)
    for _ in range(2):
        assert torch.equal(picture_of(fast), picture_of(tiny_vae()))
    assert "runs in PyTorch. No engine could be built. FP32 GEMM" in log.text and log.text.count("Building") == 1


def test_onnx_runtime_whose_cuda_provider_does_not_load_counts_as_the_cpus(monkeypatch):
    """As onnxruntime-gpu does without its CUDA: it lists the provider, and its sessions go without."""
    listed = onnxruntime.get_available_providers()
    if "CUDAExecutionProvider" in listed:
        pytest.skip("this ONNX Runtime may really have CUDA")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", *listed])
    ort_backend._cuda_provider_loads.cache_clear()
    opened = OnnxRuntimeBackend(torch.device("cuda", 0))
    assert (opened.device.type, opened.built_with.gpu) == ("cpu", "the CPU")
