"""The earlier packs' bare plans. Without a GPU, an ONNX graph with their tensor names takes the plan's place."""

import gc

import comfy.model_management
import comfy.sd
import onnx
import pytest
import torch

from comfyui_tensorrt_anvil.compat.architecture import LegacyArchitecture
from comfyui_tensorrt_anvil.compat.kinds import kind_named
from comfyui_tensorrt_anvil.compat.plan_inputs import PlanInputs
from comfyui_tensorrt_anvil.runtime.engine import ShapeRange
from comfyui_tensorrt_anvil.runtime.errors import (
    AnvilError,
    BackendError,
    BundleError,
    OutOfProfileError,
    UnsupportedError,
)
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size

from support import assert_differs, assert_same_picture, prompt, run_node, sample
from support.adapters import kohya, lora_file, with_lora
from support.controls import Residuals, controlled
from support.legacy_plans import (
    ORIGINAL,
    REFORGE,
    SHORT,
    installed,
    load,
    onnx_plan,
    original_loader,
    reforge_loader,
    tensorrt_plan,
)
from support.table import image_given, noise, still

pytestmark = pytest.mark.usefixtures("comfyui")
full = pytest.mark.full


@pytest.fixture(scope="module")
def sd15_plan(comfyui):
    return installed(onnx_plan("sd15"))


@pytest.fixture(scope="module")
def flux_plan(comfyui):
    return installed(onnx_plan("flux", rows=2, cells=16, tokens=40))


def clip(frames):
    return {
        "latent": {"samples": torch.zeros(frames, 4, 16, 16)},
        **{
            side: [[noise(1, 1, 64) * sign, {"concat_latent_image": noise(1, 4, 16, 16)}]]
            for side, sign in (("positive", 1), ("negative", -1))
        },
    }


def short_prompts(model, **values):
    return {"positive": prompt(model, 1, 40, **values), "negative": prompt(model, 2, 40, **values)}


@pytest.mark.parametrize("names", [ORIGINAL, REFORGE, SHORT], ids=["original", "reforge", "short"])
def test_either_loader_takes_either_packs_tensor_names(names):
    name, model = installed(onnx_plan("sdxl", names)), load("sdxl")
    picture = assert_same_picture(original_loader(name, "sdxl_base"), model, **short_prompts(model))
    assert torch.equal(sample(reforge_loader(name, "SDXL"), **short_prompts(model)), picture)


@pytest.mark.parametrize(
    ("kind", "model_type", "inputs"),
    [
        pytest.param("sd15", "sd1.x", still()),
        pytest.param("sd15_inpaint", "sd1.x", image_given, marks=full),
        pytest.param("sd15_pix2pix", "SD15", image_given, marks=full),
        pytest.param("sdxl_refiner", "sdxl_refiner", still(), marks=full),
    ],
)
def test_a_dynamic_unet_at_a_size_that_it_was_not_traced_at(kind, model_type, inputs):
    model = load(kind)
    assert_same_picture(original_loader(installed(onnx_plan(kind)), model_type), model, **inputs(model))


@full
def test_sd2_768_is_sampled_with_v_prediction():
    name, model = installed(onnx_plan("sd2")), load("sd2")
    with_v = run_node("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)
    prompts = short_prompts(model)
    assert_differs(
        assert_same_picture(original_loader(name, "sd2.x-768v"), with_v, **prompts), sample(model, **prompts)
    )


@pytest.mark.parametrize(
    ("kind", "model_type", "sampling"), [("sdxl_v", "sdxl_base", "v_prediction"), ("sd15", "sd2.x-768v", "eps")]
)
def test_a_plan_that_predicts_something_else_stops_with_the_node_that_mends_it(kind, model_type, sampling):
    fast, model = original_loader(installed(onnx_plan(kind)), model_type), load(kind)
    with pytest.raises(UnsupportedError, match=f"Add a ModelSamplingDiscrete node.*sampling at {sampling}"):
        sample(fast, **short_prompts(model))
    mended = run_node("ModelSamplingDiscrete", model=fast, sampling=sampling, zsnr=kind == "sdxl_v")
    assert_same_picture(mended, model, **short_prompts(model))


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        ("flux", "flux"),
        pytest.param("flux", "flux_dev", marks=full),
        pytest.param("flux_schnell", "flux", marks=full),
        pytest.param("flux_schnell", "flux_schnell", marks=full),
        pytest.param("sd3", "sd3", marks=full),
        pytest.param("auraflow", "auraflow", marks=full),
    ],
)
def test_a_static_transformer_also_at_an_odd_latent_that_pads_to_its_size(kind, model_type):
    model = load(kind)
    fast = original_loader(installed(onnx_plan(kind, rows=2, cells=16, tokens=40)), model_type)
    for height in (128, 120):
        assert_same_picture(fast, model, height=height, **short_prompts(model, guidance=2.0))


@full
def test_flux_fill_is_recognised_by_its_channels():
    model, mask = load("flux_fill"), (noise(1, 1, 128, 128) > 0).float()
    fast = original_loader(installed(onnx_plan("flux_fill", rows=2, cells=16, tokens=40)), "flux_dev")
    image = {"concat_latent_image": noise(1, 16, 16, 16) * 4, "concat_mask": mask}
    assert_same_picture(fast, model, **short_prompts(model, **image))


@full
def test_svd_splits_between_clips_and_refuses_another_clip_length():
    # Six rows could be one clip, or two, or three: the plan does not list which.
    fast = original_loader(installed(onnx_plan("svd", rows=6, cells=16, tokens=1, frames=3)), "svd")
    for cfg in (1.0, 2.0):
        assert_same_picture(fast, load("svd"), cfg=cfg, **clip(3))
    for frames in (2, 6):
        with pytest.raises(OutOfProfileError, match=rf"{frames} frames \(it takes 3\)"):
            sample(fast, **clip(frames))


@full
def test_a_static_plan_takes_any_batch_and_a_shorter_prompt_and_refuses_the_rest_with_the_numbers():
    model = load("sd15")
    fast = original_loader(installed(onnx_plan("sd15", rows=4, cells=16, tokens=154)), "sd1.x")
    for batch, cfg in ((1, 1.0), (3, 2.0)):
        assert_same_picture(fast, model, batch=batch, cfg=cfg, positive=prompt(model, 1), negative=prompt(model, 2))
    settings = {"positive": prompt(model, 1), "negative": prompt(model, 2)}
    with pytest.raises(OutOfProfileError, match=r"width of 192 pixels \(it takes 128\)"):
        sample(fast, width=192, **settings)
    with pytest.raises(OutOfProfileError, match=r"prompt of 231 tokens \(it takes 1 to 154\)"):
        sample(fast, **{**settings, "positive": prompt(model, 1, 231)})
    with pytest.raises(OutOfProfileError, match="154 to 154 tokens, and one of 100"):
        sample(fast, cfg=1.0, **{**settings, "positive": prompt(model, 1, 100)})


def test_a_plans_ranges_become_pixels_clips_and_tokens():
    shapes = {
        "x": ShapeRange((14, 8, 64, 72), (28, 8, 96, 104), (56, 8, 128, 136)),
        "context": ShapeRange((14, 1, 1024), (28, 2, 1024), (56, 3, 1024)),
    }
    legacy = LegacyArchitecture(
        {}, 8, kind=kind_named("svd"), inputs=PlanInputs({}, shapes, torch.float16), clip_frames=14
    )
    assert legacy.profile() == Profile(Size(1, 576, 512, 1, 14), Size(2, 832, 768, 2, 14), Size(4, 1088, 1024, 3, 14))


def test_what_a_plan_cannot_take_is_refused_by_name_and_the_next_sampler_works(sd15_plan):
    fast, model = original_loader(sd15_plan, "sd1.x"), load("sd15")
    prompts = {"positive": prompt(model, 1), "negative": prompt(model, 2)}
    with pytest.raises(UnsupportedError, match="the input 'control'"):
        sample(fast, **controlled(model, Residuals({"middle": [(256, 8, 8)]})))
    with pytest.raises(UnsupportedError, match="'output_block_patch' from FreeU"):
        sample(run_node("FreeU", model=fast, b1=1.1, b2=1.2, s1=0.9, s2=0.2), **prompts)
    with pytest.raises(UnsupportedError, match="'attn1' from PerturbedAttentionGuidance"):
        sample(run_node("PerturbedAttentionGuidance", model=fast, scale=3.0), **prompts)
    with pytest.raises(AttributeError, match="earlier pack's engine has no 'input_blocks'"):
        fast.get_model_object("diffusion_model.input_blocks")
    with pytest.raises(UnsupportedError, match=r"takes 'context' with the shape .*64\], but got \[2, 77, 96\]"):
        sample(fast, positive=[[noise(1, 77, 96), {}]], negative=[[noise(1, 77, 96), {}]])
    assert_same_picture(fast, model, **prompts)


def test_flux_inputs_that_the_plan_lacks_or_needs_are_named(flux_plan):
    fast, model = original_loader(flux_plan, "flux_dev"), load("flux")
    with pytest.raises(UnsupportedError, match="the input 'ref_latents'"):
        sample(fast, **short_prompts(model, reference_latents=[noise(1, 16, 8, 8)]))
    with pytest.raises(UnsupportedError, match="needs 'guidance'"):
        sample(fast, **short_prompts(model, guidance=None))


def test_no_kind_of_lora_or_merge_passes_unnoticed(sd15_plan):
    fast, model, lora = original_loader(sd15_plan, "sd1.x"), load("sd15"), kohya("sd15")
    name = lora_file(lora)
    hooks = run_node("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
    for attempt in (
        lambda: with_lora(fast, name),
        lambda: comfy.sd.load_bypass_lora_for_models(fast, None, lora, 1.0, 0.0),
        lambda: sample(fast, positive=prompt(model, 1, hooks=hooks), negative=prompt(model, 2)),
        lambda: run_node("ModelMergeSimple", model1=fast, model2=model, ratio=0.5),
        lambda: run_node("ModelMergeSimple", model1=model, model2=fast, ratio=0.5),
    ):
        with pytest.raises(UnsupportedError, match="cannot take a LoRA or a merge: it has no weight map"):
            attempt()


def test_sampling_nodes_and_step_caches_after_the_loader_have_their_effect(sd15_plan):
    fast, model = original_loader(sd15_plan, "sd1.x"), load("sd15")
    settings = {"positive": prompt(model, 1), "negative": prompt(model, 2), "steps": 6, "width": 64, "height": 64}
    plain = sample(fast, **settings)
    for node, inputs in {
        "ModelSamplingDiscrete": {"sampling": "v_prediction", "zsnr": True},
        "EasyCache": {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False},
    }.items():
        patched = (run_node(node, model=each, **inputs) for each in (fast, model))
        assert_differs(assert_same_picture(*patched, **settings), plain)


@full
def test_comfyui_counts_unloads_and_reloads_the_plan(sd15_plan):
    fast, model = original_loader(sd15_plan, "sd1.x"), load("sd15")
    assert fast.loaded_size() == len(onnx_plan("sd15")) and fast in comfy.model_management.loaded_models()
    comfy.model_management.unload_all_models()
    engine = fast.engine
    assert engine.resident is None and fast.loaded_size() == 0
    assert_same_picture(fast, model, positive=prompt(model, 1), negative=prompt(model, 2))
    del fast
    gc.collect()
    assert engine.resident is None


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("sdxl_base", "no input 'y' or 'vector_cond'"), ("Anima", "'x' has the shape"), ("flux", "no input 'y'")],
)
def test_the_wrong_model_type_is_refused(sd15_plan, model_type, reason):
    with pytest.raises(BundleError, match=f"does not suit model_type '{model_type}': .*{reason}"):
        original_loader(sd15_plan, model_type)


def test_an_input_that_the_model_type_does_not_give_is_named(flux_plan):
    with pytest.raises(BundleError, match="it takes 'guidance'"):
        original_loader(flux_plan, "sd3")
    with pytest.raises(AnvilError, match="no model_type 'sd4'"):
        original_loader(flux_plan, "sd4")


def relu_graph(name="image", element_type=onnx.TensorProto.FLOAT, initializers=()):
    given, made = (onnx.helper.make_tensor_value_info(each, element_type, [1, 4]) for each in (name, "h"))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", [name], ["h"])], "g", [given], [made], initializers)
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def test_files_that_are_no_diffusion_plan_are_refused():
    elsewhere = onnx.TensorProto(name="w", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    elsewhere.external_data.add(key="location", value="README.md")
    for content, reason in (
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "holds no TensorRT plan"),
        (relu_graph()[:-9], "ONNX graph is damaged"),
        (relu_graph(), r"takes the inputs \['image'\]"),
        (relu_graph("x", onnx.TensorProto.DOUBLE), "unsupported type"),
        (relu_graph("x", initializers=[elsewhere]), "keeps weights in another file"),
    ):
        with pytest.raises(AnvilError, match=reason):
            original_loader(installed(content), "sd1.x")


def test_a_real_plan_without_a_gpu_says_what_it_needs_and_anvil_load_says_who_takes_it():
    pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no build for this platform")
    plan = tensorrt_plan(relu_graph("x"))
    for content, backend in ((plan, "tensorrt_rtx"), (b"f" + plan[1:], "tensorrt")):
        name = installed(content)
        with pytest.raises(BackendError, match=f"cannot be loaded. Backend '{backend}' needs an NVIDIA GPU"):
            original_loader(name, "sd1.x")
        with pytest.raises(BundleError, match="Load it with TensorRTLoader"):
            run_node("AnvilLoad", engine_name=name)


@pytest.mark.gpu
@pytest.mark.parametrize("names", [ORIGINAL, REFORGE], ids=["original", "reforge"])
@pytest.mark.full_on_gpu
def test_a_real_dynamic_plan(names):
    ends = ((1, 8, 77), (2, 16, 77), (4, 32, 154))
    shapes = {
        names["x"]: [(rows, 4, cells, cells) for rows, cells, _ in ends],
        names["timestep"]: [(rows,) for rows, _, _ in ends],
        names["context"]: [(rows, tokens, 64) for rows, _, tokens in ends],
    }
    plan, model = tensorrt_plan(onnx_plan("sd15", names), shapes), load("sd15")
    fast, prompts = (
        original_loader(installed(plan), "sd1.x"),
        {"positive": prompt(model, 1), "negative": prompt(model, 2)},
    )
    assert_same_picture(fast, model, width=192, batch=3, **prompts)
    with pytest.raises(OutOfProfileError, match="it takes 64 to 256"):
        sample(fast, width=320, **prompts)
    with pytest.raises(BackendError, match="could not load the engine"):
        original_loader(installed(plan[: len(plan) // 2]), "sd1.x")


@pytest.mark.gpu
@pytest.mark.full_on_gpu
def test_a_real_svd_plan_shows_its_clip_length():
    plan = tensorrt_plan(onnx_plan("svd", rows=6, cells=16, tokens=1, frames=3))
    fast = original_loader(installed(plan), "svd")
    assert_same_picture(fast, load("svd"), **clip(3))
    with pytest.raises(OutOfProfileError, match=r"6 frames \(it takes 3\)"):
        sample(fast, **clip(6))
