import re
from pathlib import Path

import comfy.model_management
import folder_paths
import nodes
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_lora_extract import LoraSave

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.refit import patched_engine
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, UnsupportedError

from support import (
    SIDE,
    adapters,
    assert_differs,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    load,
    load_file,
    model_folder,
    node_outputs,
    run_node,
    sample,
    unique,
)
from support.adapters import convolutions, kohya, lora_file, with_lora


def everywhere(seed):
    """Reaches weights inside the plan as well as those beside it."""
    return lora_file({**kohya("sd15", seed), **convolutions("sd15", seed)})


def sent(log):
    counts = [int(count) for count in re.findall(r"Sent (\d+) in", log.text)]
    log.clear()
    return counts


def own_checkpoint(seed):
    return save(random_checkpoint("sd15", seed), model_folder("diffusion_models") / f"{unique('own')}.safetensors")


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        *(
            ("sd15", name)
            for name in ("kohya", "diffusers", "loha", "lokr", "dora", "oft", "convolutions", "norm_diffs")
        ),
        ("sdxl", "kohya"),
        ("flux", "kohya"),
        ("flux", "diffusers"),
    ],
)
def test_every_adapter_kind_gives_pytorchs_picture(kind, adapter, backend, log):
    model, name = load(kind), lora_file(getattr(adapters, adapter)(kind))
    picture = assert_same_picture(with_lora(engine(kind, backend), name), with_lora(model, name))
    assert_differs(picture, sample(model))
    assert "not loaded" not in log.text and re.search(r"(\d+) of \1 patched weights reached", log.text)


def test_stacks_and_negative_strengths(backend):
    first, second = everywhere(1), everywhere(2)
    fast, model = (
        with_lora(with_lora(base, first, 0.7), second, -0.8) for base in (engine("sd15", backend), load("sd15"))
    )
    assert_differs(assert_same_picture(fast, model), sample(model.parent))


def test_a_then_b_then_none_is_exactly_the_base_again(backend):
    fast, model = engine("sd15", backend), load("sd15")
    base = sample(fast)
    names = [everywhere(1), lora_file({**convolutions("sd15", 2), **adapters.norm_diffs("sd15")})]
    branches = [with_lora(fast, name) for name in names]
    pictures = [
        assert_same_picture(branch, with_lora(model, name)) for branch, name in zip(branches, names, strict=True)
    ]
    assert_differs(*pictures)
    assert torch.equal(sample(fast), base)
    assert torch.equal(sample(branches[0]), pictures[0])


def test_only_changed_weights_are_sent(backend, log):
    first = with_lora(engine("sd15", backend), lora_file(kohya("sd15")))
    sample(first)
    assert sent(log) == [len(first.patches)]
    sample(first)
    sample(run_node("ModelSamplingDiscrete", model=first, sampling="v_prediction", zsnr=False))
    assert sent(log) == []
    sample(with_lora(first, lora_file(convolutions("sd15"))))
    sample(first)
    assert sent(log) == [4, 4]


def test_a_lora_node_that_runs_again_unchanged_sends_nothing(backend, log):

    fast, name, loader = engine("sd15", backend), everywhere(1), nodes.LoraLoaderModelOnly()
    for strength in (1.0, 1.0, 0.5):
        sample(loader.load_lora_model_only(fast, name, strength)[0])
    assert len(sent(log)) == 2


def test_weights_may_travel_one_at_a_time(backend, monkeypatch):
    monkeypatch.setattr(patched_engine, "_BYTES_AT_ONCE", 1)
    name = everywhere(1)
    assert_same_picture(with_lora(engine("sd15", backend), name), with_lora(load("sd15"), name))


def test_the_source_is_found_after_a_rename_and_an_impostor_is_not_used(backend):
    path, name = own_checkpoint(11), everywhere(1)
    model = load_file(path)
    engine_name, expected = export(model, backend), sample(with_lora(model, name))
    renamed = model_folder("checkpoints") / f"{unique('renamed')}.safetensors"
    renamed.parent.mkdir(exist_ok=True)
    path.rename(renamed)
    save(random_checkpoint("sd15", 12), path)
    assert_matches(sample(with_lora(run_node("AnvilLoad", engine_name=engine_name), name)), expected, model)

    renamed.unlink()
    with pytest.raises(AnvilError, match=r"is not the model that .* was exported from: '.*' differs"):
        sample(with_lora(run_node("AnvilLoad", engine_name=engine_name), name))
    path.unlink()
    with pytest.raises(AnvilError, match=rf"needs the weights of {path.name}.*model input"):
        sample(with_lora(run_node("AnvilLoad", engine_name=engine_name), name))
    assert_matches(
        sample(with_lora(run_node("AnvilLoad", engine_name=engine_name, model=model), name)), expected, model
    )


def test_another_checkpoint_on_the_model_input_is_refused(comfyui):
    with pytest.raises(AnvilError, match="The connected model is not the model"):
        run_node("AnvilLoad", engine_name=export(load("sd15"), "onnxruntime"), model=load("sd15", seed=1))


def test_the_export_nodes_own_model_takes_loras_while_its_source_is_patched(backend):
    model, name = load("sd15"), everywhere(1)
    settings = {"filename_prefix": "test", "width": SIDE, "height": SIDE, "batch_size": 2, "backend": backend}
    exported, _ = node_outputs("AnvilExport", model=model, **settings)
    sample(with_lora(model, everywhere(2)))
    assert_same_picture(with_lora(exported, name), with_lora(model, name))


@pytest.mark.parametrize("how", ["lora", "merge"])
def test_what_was_exported_with_the_model_stays_under_later_loras(how, backend):
    model, later = load("sd15"), everywhere(2)
    if how == "lora":
        baked = with_lora(model, everywhere(1))
    else:
        baked = run_node("ModelMergeSimple", model1=model, model2=load("sd15", seed=1), ratio=0.7)
    fast = run_node("AnvilLoad", engine_name=export(baked, backend))
    picture = assert_same_picture(with_lora(fast, later), with_lora(baked, later))
    assert_differs(picture, sample(with_lora(model, later)))
    assert_same_picture(fast, baked)


def test_an_engine_merges_on_either_side(backend):
    fast, model, other = engine("sd15", backend), load("sd15"), load("sd15", seed=1)
    expected = sample(run_node("ModelMergeSimple", model1=model, model2=other, ratio=0.5))
    for first, second in ((fast, other), (other, fast)):
        assert_matches(sample(run_node("ModelMergeSimple", model1=first, model2=second, ratio=0.5)), expected, model)


@pytest.mark.parametrize("kind", ["sd15", "sd35_medium"])  # whose norms are not ComfyUI's layers
def test_a_lora_extracted_from_an_engine_is_the_one_from_its_checkpoint(kind, comfyui):
    def extracted(model):
        name, difference = unique("lora"), run_node("ModelMergeSubtract", model1=model, model2=other, multiplier=1.0)
        settings = {"filename_prefix": name, "rank": 4, "lora_type": "full_diff", "bias_diff": True}
        LoraSave.execute(model_diff=difference, **settings)
        (path,) = Path(folder_paths.get_output_directory()).glob(f"{name}*")
        return safetensors.torch.load_file(path)

    other = load(kind, seed=1)
    torch.testing.assert_close(extracted(engine(kind, "onnxruntime")), extracted(load(kind)), rtol=0, atol=0)


def test_an_engine_is_refused_as_the_source_of_another(comfyui):
    with pytest.raises(UnsupportedError, match="The connected model is an engine"):
        run_node("AnvilLoad", engine_name=export(load("sd15"), "onnxruntime"), model=engine("sd15", "onnxruntime"))


def test_weights_that_a_lora_misses_are_counted(backend, log):
    weights = convolutions("sd15")
    weights["lora_unet_out_2.lora_up.weight"] = torch.zeros(9, 4, 1, 1)
    name, fast = lora_file(weights), engine("sd15", backend)
    assert_same_picture(with_lora(fast, name), with_lora(load("sd15"), name))
    assert "3 of 4 patched weights reached the engine. The others, such as 'out.2.weight'" in log.text
    with_lora(fast, lora_file(kohya("flux")))
    assert "None of the weights from this LoRA are for the engine's model" in log.text


def test_with_lora_off_the_engine_runs_and_refuses_a_lora(backend):
    fast = engine("sd15", backend, lora=False)
    assert_same_picture(fast, load("sd15"))
    with pytest.raises(UnsupportedError, match="exported with lora off"):
        with_lora(fast, everywhere(1))


@pytest.mark.parametrize("how", ["cancel", "failure"])
def test_a_refit_that_stops_halfway_leaves_no_half_patched_engine(how, backend, monkeypatch):
    fast, name = engine("sd15", backend), everywhere(1)
    base, patched = sample(fast), with_lora(fast, name)
    monkeypatch.setattr(patched_engine, "_BYTES_AT_ONCE", 1)

    def stop(delta):
        if how == "failure":
            raise ValueError
        comfy.model_management.interrupt_current_processing()
        return delta

    broken = patched.clone()
    broken.add_patches({("diffusion_model.out.0.bias", None, stop): (torch.ones(128),)})
    broken.add_patches({"diffusion_model.out.2.bias": (torch.ones(4),)})
    with pytest.raises(ValueError if how == "failure" else comfy.model_management.InterruptProcessingException):
        sample(broken)
    assert fast.loaded_size() == 0
    assert torch.equal(sample(fast), base)
    assert_same_picture(patched, with_lora(load("sd15"), name))
