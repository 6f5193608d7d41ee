import gc
import shutil
from pathlib import Path

import comfy.model_management
import comfy.model_sampling
import folder_paths
import nodes
import pytest
import torch
import utils.extra_config

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.runtime.errors import BundleError, OutOfProfileError, UnsupportedError

from support import (
    RANGED,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    load_file,
    model_folder,
    prompt,
    run_node,
    sample,
    slow,
    unique,
)
from support.raw_bundles import ABSENT, changed, content_of, parts_of


def listed():
    return nodes.NODE_CLASS_MAPPINGS["AnvilLoad"].INPUT_TYPES()["required"]["engine_name"][1]["options"]


@pytest.mark.parametrize(
    ("kind", "node", "settings"),
    [
        ("sd15", "ModelSamplingDiscrete", {"sampling": "v_prediction", "zsnr": True}),
        slow("sd15", "ModelSamplingDiscrete", {"sampling": "lcm", "zsnr": False}),
        slow(
            "sdxl",
            "ModelSamplingContinuousEDM",
            {"sampling": "edm_playground_v2.5", "sigma_max": 80, "sigma_min": 0.002},
        ),
        ("flux", "ModelSamplingFlux", {"max_shift": 1.15, "base_shift": 3.5, "width": 128, "height": 128}),
        slow("flux", "ModelSamplingAuraFlow", {"shift": 0.2}),
    ],
)
def test_sampling_settings_from_a_node_come_back(comfyui, kind, node, settings):
    model = run_node(node, model=load(kind), **settings)
    fast = run_node("AnvilLoad", engine_name=export(model, "onnxruntime"))
    assert_same_picture(fast, model)
    restored, original = (each.get_model_object("model_sampling") for each in (fast, model))
    assert [base.__name__ for base in type(restored).__bases__] == [base.__name__ for base in type(original).__bases__]
    assert torch.equal(restored.sigmas, original.sigmas)
    assert not torch.equal(restored.sigmas, load(kind).get_model_object("model_sampling").sigmas)
    assert type(fast.get_model_object("latent_format")) is type(model.get_model_object("latent_format"))


def test_only_the_file_is_needed_and_the_checkpoints_own_prediction_type_comes_back(comfyui):
    path = save(random_checkpoint("sdxl_v", seed=5), model_folder("diffusion_models") / f"{unique('v')}.safetensors")
    model = load_file(path)
    expected, name = sample(model), export(model, "onnxruntime")
    path.unlink()
    renamed = f"{unique('moved')} 模型.bundle"
    folders.engine_path(name).rename(folders.export_folder() / renamed)

    fast = run_node("AnvilLoad", engine_name=renamed)
    assert_matches(sample(fast), expected, model)
    sampling = fast.get_model_object("model_sampling")
    assert isinstance(sampling, comfy.model_sampling.V_PREDICTION) and sampling.zsnr


def test_another_packs_sampling_class_is_refused_rather_than_lost(comfyui):
    class Halved(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.EPS):
        def calculate_input(self, sigma, noise):
            return noise / 2

    model = load("sd15").clone()
    model.add_object_patch("model_sampling", Halved())
    with pytest.raises(UnsupportedError, match=r"Halved.*after Load Engine"):
        export(model, "onnxruntime")


def test_new_engines_are_listed_from_every_folder_without_a_restart(comfyui, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", dict(folder_paths.folder_names_and_paths))
    before = list(listed())
    name = export(load("sd15"), "onnxruntime", filename_prefix=unique("new") + "\\a")
    assert name not in before and name in listed()

    (tmp_path / "paths.yaml").write_text("other:\n  tensorrt: engines\n")
    utils.extra_config.load_extra_path_config(str(tmp_path / "paths.yaml"))
    for folder in (tmp_path / "engines", Path(folder_paths.get_output_directory()) / "tensorrt"):
        folder.mkdir(parents=True, exist_ok=True)
        copy = Path(shutil.copy(folders.engine_path(name), folder / f"{unique('copy')}.bundle"))
        assert copy.name in listed() and folders.engine_path(copy.name) == copy
    assert folders.engine_path(name.replace("/", "\\")) == folders.engine_path(name)
    with pytest.raises(BundleError, match=r"no engine 'absent\.bundle'"):
        run_node("AnvilLoad", engine_name="absent.bundle")


def test_the_memory_manager_sees_the_engine_unloads_it_and_reloads_it(backend):
    model, fast = load("sd15"), engine("sd15", backend)
    assert fast.loaded_size() == 0
    first = sample(fast)
    assert fast in comfy.model_management.loaded_models()
    assert fast.loaded_size() == fast.model_size() >= model.model_size()
    assert fast.loaded_size() == pytest.approx(fast.engine.bundle.path.stat().st_size, rel=0.01)

    comfy.model_management.unload_all_models()
    assert fast.loaded_size() == 0 and fast.engine.resident is None
    assert torch.equal(sample(fast), first)


def test_dropping_the_model_frees_the_engine_without_a_garbage_collection(backend):
    fast = engine("sd15", backend)
    sample(fast)
    loaded = fast.engine
    gc.disable()
    try:
        del fast
        assert loaded.resident is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("settings", "size", "message"),
    [
        ({}, (136, 128), r"136x128 with a width of 136 pixels \(it takes 128\).*max_width = 136"),
        slow(RANGED, (128, 56), r"128x56 with a height of 56 pixels \(it takes 64 to 1280\).*min_height = 56"),
    ],
)
def test_a_size_outside_the_profile_gets_the_numbers_and_the_setting(backend, settings, size, message):
    with pytest.raises(OutOfProfileError, match=message):
        sample(engine("sd15", backend, **settings), *size)


def test_a_prompt_that_is_too_long_is_not_cut(backend):
    fast = engine("sd15", backend)
    with pytest.raises(OutOfProfileError, match=r"1078 tokens \(it takes 1 to 1024\).*max_prompt_tokens = 1078"):
        sample(fast, positive=prompt(fast, 1, 14 * 77))


def test_an_engine_is_not_saved_as_a_checkpoint_of_nothing(comfyui):
    with pytest.raises(UnsupportedError, match="cannot be saved"):
        run_node("ModelSave", model=engine("sd15", "onnxruntime"), filename_prefix="saved")


@pytest.mark.parametrize(("kind", "section"), [("sd15", "bound"), ("auraflow", "outside"), ("sd15", "kept")])
def test_a_bundle_that_lacks_a_stored_weight_stops_the_loader(comfyui, kind, section):
    model = load(kind).clone()
    if section == "kept":  # a patched weight that is a constant of the plan
        model.add_patches({"diffusion_model.out.2.bias": (torch.ones(4),)})
    path = folders.engine_path(export(model, "onnxruntime"))
    manifest, tensors = parts_of(path)
    lost = min(name for name in tensors if name.startswith(f"{section}/"))
    damaged = path.with_stem(unique("damaged"))
    damaged.write_bytes(content_of(manifest, changed(tensors, [lost], ABSENT)))
    with pytest.raises(BundleError, match=f"is damaged.*lacks the weight '{lost.removeprefix(f'{section}/')}'"):
        run_node("AnvilLoad", engine_name=folders.engine_name(damaged))
