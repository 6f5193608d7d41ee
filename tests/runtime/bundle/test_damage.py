"""Bytes that change inside a file whose structure stays whole."""

import mmap
import shutil

import comfy.model_management
import psutil
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.bundle import container
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BundleError

from support import TOLERANCE, accelerate, engine, export, format_1, restart, sample, share, unique
from support.limits import linux_only, posix_only
from support.raw_bundles import zero_a_block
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
    with_patch,
)
from support.vaes import accelerate_vae, export_vae, vae_calls

pytestmark = pytest.mark.usefixtures("comfyui")
ORT = "onnxruntime"


def export_model(prefix):
    return export(tiny_model(), ORT, filename_prefix=prefix, width=SIDE, height=SIDE, batch_size=1)


def assert_right(actual, name):
    assert relative_error(actual, stored_result(name)) < TOLERANCE[torch.float32]


KINDS = {
    "latent": (export_model, lambda name: latent_of(load_model(name))),
    "picture": (
        lambda prefix: export_vae(tiny_vae(), ORT, prefix, target="decoder"),
        lambda name: picture_of(load_decoder(tiny_vae(), name)),
    ),
}


@pytest.mark.parametrize("start", [None, 100], ids=["tensor", "header"])
@pytest.mark.parametrize("result", KINDS)
def test_a_damaged_export_is_refused_by_name_and_exporting_again_replaces_it(result, start, log):
    (make, use), prefix = KINDS[result], unique("damaged")
    name = make(prefix)
    assert_right(use(name), result)
    zero_a_block(folders.engine_path(name), start)
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        use(name)
    assert make(prefix) == name and "this export replaces it" in log.text and "nothing was built" not in log.text
    assert_right(use(name), result)


def test_a_changed_number_in_the_manifest_is_damage_too():
    path = folders.engine_path(export_model(unique("digit")))
    content = path.read_bytes()
    assert b"0.18215" in content
    with pytest.raises(BundleError, match="do not match its checksum"):
        load_model(installed(path, content=content.replace(b"0.18215", b"0.98215")))


def test_a_file_is_read_through_once_and_not_at_every_start(monkeypatch):
    name, checksum, hashed = export_model(unique("once")), container._checksum, []
    monkeypatch.setattr(container, "_checksum", lambda *given: hashed.append(None) or checksum(*given))
    copy = installed(folders.engine_path(name))
    for _ in range(2):
        assert_right(latent_of(with_patch(load_model(copy))), "patched")
    assert len(hashed) == 1


def test_cached_engines_are_read_through_once_too(empty_cache, monkeypatch):
    def start():
        picture_of(accelerate_vae(tiny_vae(), ORT))
        comfy.model_management.unload_all_models()

    start()
    checksum, hashed = container._checksum, []
    monkeypatch.setattr(container, "_checksum", lambda *given: hashed.append(None) or checksum(*given))
    start()
    assert len(list(empty_cache.glob("*.live"))) == 1 and not hashed


def test_another_node_may_write_to_the_weights_that_it_is_given():
    fast = engine("sd15", ORT)
    bundle, before = fast.engine.bundle, sample(fast)
    content, state = bundle.path.read_bytes(), fast.model_state_dict()
    for name in bundle.section("bound"):
        state[f"diffusion_model.{name}"].zero_()
    comfy.model_management.unload_all_models()
    assert bundle.path.read_bytes() == content and torch.equal(sample(fast), before)


@pytest.mark.parametrize("form", ["whole", "cut_at_products"])
def test_a_first_release_bundle_is_checked_by_its_weights_digests(form):
    name = installed(MODEL_FILE) if form == "whole" else format_1.unpacked(f"{form}.bundle")
    path = folders.engine_path(name)
    zero_a_block(path, path.read_bytes().index(container.bytes_of(largest_weight(path))))
    with pytest.raises(BundleError, match=f"{path.name} is damaged.*the weight '.*' does not match its digest"):
        load_model(name)


def largest_weight(path):
    return max(container.Container(path).section("bound").values(), key=torch.numel).clone()


def test_a_first_release_vae_is_compared_with_pytorch():
    name, sound = installed(VAE_FILE), load_decoder(tiny_vae(), installed(VAE_FILE))
    picture_of(sound)  # its engine is not to stand in for the damaged copy's
    path = folders.engine_path(name)
    kernel = container.Container(path).section("whole")["constant/decoder.conv1[None:None]/kernel"].clone()
    zero_a_block(path, path.read_bytes().index(container.bytes_of(kernel)))
    with pytest.raises(AnvilError, match=f"{path.name} does not match this VAE.*It is damaged"):
        picture_of(load_decoder(tiny_vae(), name))
    assert_right(picture_of(sound), "picture")


def test_auto_passes_over_a_damaged_vae_file_and_names_it(tmp_path, monkeypatch, log):
    monkeypatch.setattr(folders, "export_folder", lambda: tmp_path)
    name = KINDS["picture"][0]("a")
    zero_a_block(folders.engine_path(name))
    fast = load_decoder(tiny_vae(), "auto")
    assert_right(picture_of(fast), "picture")
    assert vae_calls(fast, "decoder") == (0, 1) and f"{name} is damaged" in log.text


def test_damaged_engines_in_the_cache_are_built_again(empty_cache, log):
    model, vae = accelerate(tiny_model(), ORT), accelerate_vae(tiny_vae(), ORT)
    for _ in range(2):
        log.clear()
        assert_right(latent_of(model), "latent")
        assert_right(picture_of(vae), "picture")
        assert "Building engines" in log.text and log.text.count("Building an engine") == 1 and share(model) == 1
        restart()
        zero_a_block(*empty_cache.glob("*.live"))
        for path in (plans := list(empty_cache.glob("*.plan"))):
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.write_bytes(content)
    assert vae_calls(vae, "decoder") == (2, 0) and log.text.count("do not match its checksum") == 1
    assert log.text.count(".plan is damaged") == len(plans) > 0


@posix_only
def test_a_bundle_that_is_overwritten_during_a_sampler_changes_no_picture_and_is_noticed(log):
    path = folders.engine_path(export_model(unique("overwritten")))
    other = folders.engine_path(export(with_patch(tiny_model()), ORT, width=SIDE, height=SIDE, batch_size=1))
    fast = load_model(folders.engine_name(path))
    overwriting = fast.clone()
    overwriting.set_model_sampler_post_cfg_function(lambda args: shutil.copyfile(other, path) and args["denoised"])
    assert_right(latent_of(overwriting), "latent")
    assert f"{path.name} has changed on disk" in log.text
    with pytest.raises(BundleError, match=f"{path.name} was replaced while in use"):
        latent_of(with_patch(fast))


@linux_only
def test_a_bundle_is_mapped_once_and_read_only():
    path = folders.engine_path(installed(MODEL_FILE))
    fast = with_patch(load_model(folders.engine_name(path)))
    assert_right(latent_of(fast), "patched")
    sections = [fast.engine.bundle.section(name) for name in ("plan", "bound", "model")]
    maps = [each for each in psutil.Process().memory_maps(grouped=False) if each.path == str(path)]
    assert all(sections) and [each.perms for each in maps] == ["r--s"]
    assert maps[0].size < path.stat().st_size + mmap.PAGESIZE
