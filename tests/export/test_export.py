import comfy.ldm.modules.attention
import comfy.memory_management
import comfy.model_management
import comfy.utils
import pytest
import torch

from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.meta_model import make_meta_model, weights_of
from comfyui_tensorrt_anvil.export.passes.planning import Planner
from comfyui_tensorrt_anvil.export.validate import expectations, relative_error, sizes_to_check, validate
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, BackendError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size
from comfyui_tensorrt_anvil.runtime.program.runner import Runner
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import (
    RANGED,
    SIDE,
    assert_differs,
    assert_matches,
    assert_same_picture,
    engine,
    export,
    files_under,
    load,
    node_outputs,
    prompt,
    run_node,
    sample,
    unique,
)
from support.adapters import kohya, lora_file, with_lora
from support.graphs import choose_partition, spec_for, true_weights
from support.tiny import tiny_model, with_patch

KINDS = ["sd15", pytest.param("sdxl", marks=pytest.mark.full_on_gpu), "flux"]


def manifest_of(name):
    return open_bundle(folders.engine_path(name)).manifest


@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_engine_samples_the_same_picture(kind, backend):
    model = load(kind)
    name = export(model, backend)
    assert_same_picture(run_node("AnvilLoad", engine_name=name), model)
    assert manifest_of(name).built_with.backend == backend


@pytest.mark.parametrize("kind", ["sd15", pytest.param("flux", marks=pytest.mark.full_on_gpu)])
def test_a_ranged_engine_takes_odd_sizes_and_any_batch(kind, backend):
    model, fast = load(kind), engine(kind, backend, **RANGED)
    for width, height, batch in [(104, 136, 1), (64, 72, 3)]:
        assert_same_picture(fast, model, width=width, height=height, batch=batch)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["sdxl", "flux"])
def test_920_by_1280(kind, backend):
    assert_same_picture(engine(kind, backend, **RANGED), load(kind), width=920, height=1280, steps=1, cfg=1.0)


def test_any_number_of_rows_runs_on_a_fixed_batch(backend):
    assert_same_picture(engine("sd15", backend), load("sd15"), batch=7, cfg=1.0, steps=2)


@pytest.mark.parametrize("chunks", [(2, 3), pytest.param((3, 4), marks=pytest.mark.full), (6, 8)])
def test_long_and_uneven_prompts_work_by_default(chunks, backend):
    model = load("sd15")
    positive, negative = (prompt(model, seed, 77 * count) for seed, count in enumerate(chunks))
    assert_same_picture(engine("sd15", backend), model, positive=positive, negative=negative)


def test_the_last_token_counts_at_every_call(backend):
    model, fast = load("sd15"), engine("sd15", backend)
    positive = prompt(model, 1, 154)
    before = assert_same_picture(fast, model, positive=positive)
    positive[0][0][:, -1] = 8  # the same tensor at the same address
    assert_differs(assert_same_picture(fast, model, positive=positive), before)


def test_flux_takes_prompts_of_two_lengths_and_any_guidance(backend):
    model, fast = load("flux"), engine("flux", backend)
    pictures = [
        assert_same_picture(
            fast,
            model,
            positive=prompt(model, 1, 300, guidance=guidance),
            negative=prompt(model, 2, 256, guidance=guidance),
        )
        for guidance in (3.5, 2.7, None)
    ]
    assert_differs(pictures[0], pictures[1])
    assert_differs(pictures[0], pictures[2])


def test_two_rows_with_the_same_text_keep_their_own_reference(backend):
    model = load("flux")
    references = torch.randn(3, 16, 15, 12, generator=torch.Generator().manual_seed(0)) * 8

    def conditioned(references):
        return {"positive": prompt(model, 1, 8, reference_latents=[references]), "batch": 3, "cfg": 1.0}

    picture = assert_same_picture(engine("flux", backend), model, **conditioned(references))
    assert_differs(picture[1:], sample(model, **conditioned(references[:1]))[1:])


@pytest.mark.gpu
@pytest.mark.full
def test_fp32_for_a_model_that_comfyui_runs_in_16_bits(comfyui):
    fast = engine("sd15", "tensorrt_rtx", precision="fp32")
    assert fast.engine.bundle.manifest.dtype == "float32"
    assert_same_picture(fast, load("sd15"))


def test_timesteps_stay_in_fp32_in_a_16_bit_engine(comfyui):
    spec = spec_for(load("flux"), torch.bfloat16)
    backend = open_backend("onnxruntime", torch.device("cpu"), folders.cache())
    dtypes = Planner(spec, backend, folders.cache(), ignore_progress).program.inputs
    assert (dtypes["timestep"], dtypes["image"]) == ("float32", "bfloat16") and dtypes.keys() >= spec.weights.keys()


def test_neither_dynamic_vram_nor_an_attention_flag_reaches_the_trace(comfyui, monkeypatch, empty_cache):
    model = load("sdxl")
    attention = comfy.ldm.modules.attention
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_split)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    network = model.model.diffusion_model
    meta_model = make_meta_model(type(network), model.model.model_config.unet_config, torch.float64)
    assert weights_of(meta_model).keys() == network.state_dict().keys()
    choose_partition(monkeypatch, "attention")
    backend = open_backend("onnxruntime", torch.device("cpu"), folders.cache())
    planner = Planner(spec_for(model, torch.float32), backend, folders.cache(), ignore_progress)
    assert [step.op for step in planner.program.steps].count("attention") == 6


@pytest.mark.full_on_gpu
def test_a_lora_before_the_node_is_included_and_one_from_another_branch_is_not(backend):
    model = load("sd15")
    base = sample(model)
    included, other = (with_lora(model, lora_file(kohya("sd15", seed))) for seed in (1, 2))
    expected = sample(included)
    assert_differs(expected, base)
    names = []
    for source, picture in ((model, base), (included, expected)):
        sample(other)  # leaves its weights in the network that all three share
        names.append(export(source, backend))
        assert_matches(sample(run_node("AnvilLoad", engine_name=names[-1])), picture, model)
    assert names[0] != names[1]


def test_an_export_reuses_its_own_file_and_never_overwrites_another(comfyui):
    def exported(model):
        return folders.engine_path(export(model, "onnxruntime", filename_prefix=prefix, width=64, height=64))

    prefix, model = unique("kept") + "/", tiny_model()
    first = exported(model)
    written, second = first.stat().st_mtime_ns, exported(with_patch(model))
    assert exported(tiny_model()) == first != second and first.stat().st_mtime_ns == written

    first.write_bytes(second.read_bytes())
    assert exported(model) not in (first, second) and first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("kind", ["sd15", "flux"])
def test_the_check_catches_an_error_of_three_hundredths(kind, backend):
    model = load(kind)
    opened = open_backend(backend, model.load_device, folders.cache())
    bundle = open_bundle(folders.engine_path(export(model, backend)))
    spec = spec_for(model, opened.compute_dtype(model.model_dtype()))
    weights = true_weights(model, spec)
    expected = expectations(spec, weights, model.load_device, ignore_progress)
    loaded = Runner.load(opened, bundle.section("plan"), bundle.manifest.graph["key"])
    bound = {name: weight.to(opened.device, copy=True) for name, weight in bundle.section("bound").items()}
    loaded.bind(bound)
    assert validate(spec, loaded, expected, weights).error < 0.015

    bias = "out.2.bias" if kind == "sd15" else "final_layer.linear.bias"
    wrong = weights[bias] + 0.03 * max(float(case.output.square().mean().sqrt()) for case in expected)
    if bias in bound:
        bound[bias].copy_(wrong)
    else:
        loaded.refit({bias: wrong})
    with pytest.raises(BackendError, match=r"does not match PyTorch at 128x128.* is 0\.03"):
        validate(spec, loaded, expected, weights)
    loaded.close()


def test_a_range_is_also_checked_at_an_odd_size_with_its_fewest_rows():
    profile = Profile(Size(1, 512, 1024, 1), Size(4, 1024, 1024, 77), Size(4, 1024, 1536, 1024))
    assert sizes_to_check(profile, 8) == [profile.opt, Size(1, 125 * 8, 131 * 8, 75)]


@pytest.mark.parametrize(("tuned_rows", "expected"), [(1, [1, 2]), (3, [1, 3])])
def test_beside_static_kernels_the_dynamic_ones_are_checked_with_one_row_and_with_more(tuned_rows, expected):
    profile = Profile(Size(1, 512, 1024, 77), Size(tuned_rows, 1024, 1024, 77), Size(4, 1024, 1024, 77))
    assert sizes_to_check(profile, 8, static=True) == [profile.opt, *(Size(rows, 1000, 1024, 77) for rows in expected)]


def test_a_model_that_overflows_leaves_no_file(backend):
    model, prefix = load("sd15").clone(), unique("overflow")
    model.add_patches({"diffusion_model.out.2.bias": (torch.full((4,), torch.inf),)})
    with pytest.raises(BackendError, match="non-finite"):
        export(model, backend, filename_prefix=prefix + "/")
    assert files_under(prefix) == []


@pytest.mark.parametrize("at", [0.1, 0.5])
def test_cancel_stops_an_export_and_leaves_no_file(at, backend, empty_cache, monkeypatch):
    model, prefix, seen = load("flux"), unique("cancelled"), []

    def on_progress(value, total, preview, node_id=None):
        seen.append(value / total)
        comfy.model_management.interrupt_current_processing(value / total >= at)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", on_progress)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        export(model, backend, filename_prefix=prefix + "/")
    assert seen == sorted(seen) and len(seen) > 3 and at <= seen[-1] < 0.9
    assert files_under(prefix) == []
    monkeypatch.undo()
    assert_same_picture(engine("flux", backend), model)


def test_a_patch_before_export_is_refused_by_name(comfyui):
    model = run_node("FreeU", model=load("sd15"), b1=1.1, b2=1.2, s1=0.9, s2=0.2)
    with pytest.raises(UnsupportedError, match="'output_block_patch' from FreeU"):
        export(model, "onnxruntime")


def test_a_cfg_function_stays_on_the_output_and_the_node_says_that_the_file_lacks_it(comfyui, log):
    model = run_node("RescaleCFG", model=load("sd15"), multiplier=1.0)
    settings = {"filename_prefix": "test", "width": SIDE, "height": SIDE, "batch_size": 2}
    exported, _ = node_outputs("AnvilExport", model=model, **settings)
    assert "does not hold sampler_cfg_function" in log.text and "uses ONNX Runtime, not TensorRT" in log.text
    assert relative_error(assert_same_picture(exported, model, cfg=8.0), sample(load("sd15"), cfg=8.0)) > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_width": 256}, "width of 128 pixels, but min_width is 256"),
        ({"max_batch_size": 1}, "batch of 2, but max_batch_size is 1"),
        ({"frames": 14}, "frames is 14"),
        ({"precision": "bf16"}, "ONNX Runtime.*cannot compute in bf16"),
        ({"filename_prefix": "../out"}, "leaves the tensorrt folder"),
        ({"filename_prefix": "C:\\out"}, "leaves the tensorrt folder"),
        ({"filename_prefix": "a?b"}, "Windows forbids"),
    ],
)
def test_impossible_settings_are_refused(comfyui, settings, message):
    with pytest.raises(AnvilError, match=message):
        export(load("sd15"), "onnxruntime", **settings)
