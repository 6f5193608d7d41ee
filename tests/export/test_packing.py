"""precision fp8 and int8. They round coarsely, so each result is held to what that rounding gives in PyTorch."""

import gc
import weakref

import comfy.memory_management
import comfy.model_management
import comfy.sd
import pytest
import safetensors.torch
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.trace.holes import Form
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.export.weights.packing import pack
from comfyui_tensorrt_anvil.export.weights.sources import model_weights
from comfyui_tensorrt_anvil.runtime.bundle.summary import summarize
from comfyui_tensorrt_anvil.runtime.dtypes import FP8
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.packed import LARGEST, Packed

from support import (
    SIDE,
    accelerate,
    assert_differs,
    engine,
    export,
    load,
    load_file,
    model_folder,
    prompt,
    run_node,
    sample,
    share,
    unique,
)
from support.adapters import kohya, lora_file, with_lora
from support.graphs import runner_for
from support.networks import load_quantized, quantized_checkpoint, small
from support.table import CASES

# Of a sampled latent. Each factor of a matmul keeps three bits after its first, and so is off by about 2.7%.
FP8_TOLERANCE = 0.1
# ComfyUI's own 8-bit matmuls are slow on a CPU.
SMALL = {"width": 80, "height": 64, "max_prompt_tokens": 32}


def small_sample(model):
    return sample(model, **small(model))


def assert_near(fast, model, other=None, **settings):
    """`other` is what ignoring the thing under test would give."""
    actual, expected = sample(fast, **settings), sample(model, **settings)
    assert relative_error(actual, expected) < FP8_TOLERANCE
    assert other is None or relative_error(other, expected) > 2 * FP8_TOLERANCE
    return actual


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1.0, 0.00037])
def test_a_matrix_that_came_from_fp8_keeps_its_values(dtype, scale):
    values = (
        (torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * (0.05 if scale == 1 else 200))
        .clamp(-448, 448)
        .to(FP8)
    )
    scale = torch.tensor([scale])
    packed = pack("w", (values.float() * scale).to(dtype), Packed(values, scale), is_rounded=False)
    assert torch.equal(packed.unpacked(), values.float() * scale)
    assert packed.values.float().abs().max() >= 224


def test_a_patch_smaller_than_fp8s_steps_survives_on_average():
    weight = torch.full((256, 256), 1.01)
    assert pack("w", weight, None, is_rounded=False).unpacked().mean() == 1
    assert pack("w", weight, None, is_rounded=True).unpacked().mean() == pytest.approx(1.01, abs=0.001)


def test_a_patch_smaller_than_int8s_steps_survives_on_average_and_a_large_one_widens_only_its_row():
    like = Packed(torch.ones(256, 256, dtype=torch.int8), torch.ones(256))
    weight = torch.full((256, 256), 1.1)
    assert pack("w", weight, like, is_rounded=True).unpacked().mean() == pytest.approx(1.1, abs=0.005)
    weight[0] = -300
    packed = pack("w", weight, like, is_rounded=False)
    torch.testing.assert_close(packed.unpacked()[0], weight[0])
    assert torch.equal(packed.unpacked()[1:], like.unpacked()[1:])


def through_one_layer(backend, packed, rows):
    dtype, side = packed.values.dtype, packed.values.shape[1]
    form = Form(False, dtype, len(packed.scale), scales_rows=True, rotation=packed.rotation)
    layer = torch.nn.Sequential(torch.nn.Linear(side, side, bias=False))
    with runner_for(layer, lambda count: {"input": torch.empty(count, side)}, backend, {"0.weight": form}) as runner:
        on_device = packed.to(runner.device)
        runner.bind({"0.weight": on_device.values, "0.weight/scale": on_device.scale})
        return runner.run({"input": rows}).cpu()


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_rows_of_any_magnitude_come_through_an_8_bit_matmul(backend, dtype):
    side = 64
    rows, matrix = torch.randn(2, side, side, generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(-6, 6, side)[:, None]
    rows[0] = 0
    like = None if dtype == FP8 else Packed(matrix.to(dtype), torch.full((side,), 0.01))
    packed = pack("w", matrix, like, is_rounded=False)
    output, exact = through_one_layer(backend, packed, rows), rows @ packed.unpacked().T
    step = rows.abs().amax(1, keepdim=True).clamp(min=1e-20) / LARGEST[dtype]
    rounded = (rows / step).to(FP8).float() if dtype == FP8 else (rows / step).round()
    expected = (rounded * step) @ packed.unpacked().T
    assert max(map(relative_error, output, expected)) < 1e-3 < relative_error(output, exact)


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_every_8_bit_value_reaches_the_engine(backend, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num().view(16, 16)
    output = through_one_layer(backend, Packed(values.to(dtype), torch.ones(1)), torch.eye(16))
    torch.testing.assert_close(output, values.T)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=() if case.kind == "flux" else pytest.mark.full)
        for case in CASES
        if case.quick and case.kind not in ("sd15", "sdxl", "svd")
    ],
)
@pytest.mark.full_on_gpu
def test_each_transformer_is_exported_with_its_blocks_in_fp8(case, backend):
    model = load(case.kind)
    fast = run_node("AnvilLoad", engine_name=export(model, backend, precision="fp8", **case.export))
    manifest = fast.engine.bundle.manifest
    sizes = {
        name: torch.Size(weight["shape"]).numel() for name, weight in manifest.weights.items() if weight.get("fp8")
    }
    assert sizes and all(name.split(".")[1].isdigit() for name in sizes)
    assert {fast.engine.bundle.section("bound")[name].dtype for name in sizes} == {FP8}
    assert_near(fast, model, **case.inputs(model))
    assert "fp8" in summarize(fast.engine.bundle.path, fast.load_device, folders.cache()).rows["Precision"]


@pytest.mark.full
def test_with_lora_off(backend):
    assert_near(engine("flux", backend, precision="fp8", lora=False), load("flux"))


def test_loras_go_in_by_refit_and_come_out_exactly(backend):
    model, fast, lora = load("flux"), engine("flux", backend, precision="fp8"), lora_file(kohya("flux"))
    base = assert_near(fast, model)
    patched = assert_near(with_lora(fast, lora), with_lora(model, lora), other=base)
    assert torch.equal(sample(fast), base) and torch.equal(sample(with_lora(fast, lora)), patched)


@pytest.mark.full_on_gpu
def test_a_lora_that_was_exported_stays_under_a_later_one(backend):
    first, second = (lora_file(kohya("flux", seed)) for seed in (1, 2))
    model = with_lora(load("flux"), first)
    fast = run_node("AnvilLoad", engine_name=export(model, backend, precision="fp8"))
    base = assert_near(fast, model, other=sample(load("flux")))
    assert_near(with_lora(fast, second), with_lora(model, second), other=sample(with_lora(load("flux"), second)))
    assert torch.equal(sample(fast), base)


def test_a_scaled_fp8_file_keeps_its_weights_and_scales_and_auto_says_that_it_doubles(comfyui, log):
    weights, name = random_checkpoint("flux", 23), "double_blocks.0.img_mlp.0.weight"
    for key in [key for key in weights if "blocks." in key and weights[key].ndim == 2]:
        scale = weights[key.removesuffix("weight") + "scale_weight"] = weights[key].float().abs().max() / 448
        weights[key] = (weights[key].float() / scale).to(FP8)
    weights["scaled_fp8"] = torch.zeros(2, dtype=FP8)
    model = load_file(save(weights, model_folder("diffusion_models") / f"{unique('fp8')}.safetensors"))
    fast = run_node("AnvilLoad", engine_name=export(model, "onnxruntime", precision="fp8", **SMALL))
    bundle = fast.engine.bundle
    assert torch.equal(bundle.section("bound")[name].float(), weights[name].float())
    assert bundle.section("bound")[f"{name}/scale"] == weights[name.removesuffix("weight") + "scale_weight"]
    base, lora = assert_near(fast, model, **small(model)), lora_file(kohya("flux"))
    assert relative_error(small_sample(with_lora(fast, lora)), base) > 2 * FP8_TOLERANCE
    assert torch.equal(small_sample(fast), base) and "Set precision to fp8" not in log.text
    assert folders.engine_path(export(model, "onnxruntime", **SMALL)).stat().st_size > 2 * bundle.path.stat().st_size
    assert "Set precision to fp8" in log.text

    merged = run_node("AnvilLoad", engine_name=export(with_lora(model, lora), "onnxruntime", precision="fp8", **SMALL))
    assert name not in merged.engine.bundle.section("kept")
    with_both, exported = small_sample(with_lora(merged, lora)), small_sample(merged)
    assert relative_error(with_both, exported) > 2 * FP8_TOLERANCE and torch.equal(
        exported, small_sample(with_lora(fast, lora))
    )


@pytest.mark.full_on_gpu
@pytest.mark.full
def test_accelerate_builds_once_and_leaves_the_16_bit_weights_unloaded(backend, log):
    model, lora = load("flux"), lora_file(kohya("flux"))
    fast = accelerate(model, backend, precision="fp8", on_unsupported="error")
    sample(fast)
    assert model.model not in [each.model for each in comfy.model_management.loaded_models()]
    base = assert_near(fast, model)
    assert_near(fast, model, width=SIDE + 48, batch=2, positive=prompt(model, 3, tokens=90))
    assert share(fast) == 1
    log.clear()
    assert_near(with_lora(fast, lora), with_lora(model, lora), other=base)
    settings = {"backend": backend, "precision": "fp8", "on_unsupported": "error"}
    assert_near(accelerate(with_lora(model, lora), **settings), with_lora(model, lora), other=base)
    shifted = [run_node("ModelSamplingSD3", model=each, shift=20.0) for each in (fast, model)]
    assert relative_error(assert_near(*shifted), base) > FP8_TOLERANCE
    assert_near(accelerate(load("flux", seed=1), **settings), load("flux", seed=1), other=base)
    assert share(fast) == 1 and "Building" not in log.text

    comfy.model_management.unload_all_models()
    network = weakref.ref(model.model)
    del model, fast, shifted
    gc.collect()
    assert network() is None


@pytest.mark.full_on_gpu
def test_accelerate_follows_a_patch_that_comes_in_the_middle_of_a_sampler(backend):
    def from_the_second_step(apply_model, call):
        if call["timestep"][0] < 1:
            call["c"]["transformer_options"]["patches"] = {
                "post_input": [lambda state: {**state, "img": -state["img"]}]
            }
        return apply_model(call["input"], call["timestep"], **call["c"])

    model = load("flux").clone()
    model.set_model_unet_function_wrapper(from_the_second_step)
    fast = accelerate(model, backend, precision="fp8", on_unsupported="error")
    assert_near(fast, model, other=sample(load("flux")))
    assert share(fast) == 1


def test_accelerate_does_not_drop_a_change_to_the_model_object(backend):
    model = load("flux")
    own = model.model._apply_model
    model.model._apply_model = lambda *args, **kwargs: own(*args, **kwargs) / 2
    with pytest.raises(UnsupportedError, match="replaced method on 'model'"):
        accelerate(model, backend, precision="fp8")


def test_a_16_bit_file_that_dynamic_vram_rounds_later_counts_as_fp8(comfyui, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    model = comfy.sd.load_diffusion_model_state_dict(random_checkpoint("flux"), {"dtype": FP8})
    weight = model_weights(model)["double_blocks.0.img_mlp.0.weight"]
    assert (weight.stored.dtype, weight.unpatched().dtype, weight.is_fp8) == (torch.bfloat16, FP8, True)


def test_a_unet_is_refused(comfyui):
    for attempt in (export, accelerate):
        with pytest.raises(AnvilError, match=r"FP8 .*for the transformer models.*'unet'.*auto"):
            attempt(load("sd15"), "onnxruntime", precision="fp8")


INT8_FORMS = pytest.mark.parametrize("form", [pytest.param("int8", marks=pytest.mark.full_on_gpu), "int8_convrot"])


def int8_engine(model, backend, **settings):
    return run_node("AnvilLoad", engine_name=export(model, backend, precision="int8", **(settings or SMALL)))


def assert_as_near_as_comfyui(fast, model, unrounded, **settings):
    settings = settings or small(model)
    actual, expected = sample(fast, **settings), sample(unrounded, **settings)
    assert relative_error(actual, expected) < 1.25 * relative_error(sample(model, **settings), expected)
    return actual


@INT8_FORMS
def test_an_int8_file_keeps_its_own_weights_and_its_picture(backend, form):
    model, name = load_quantized("flux", form), "double_blocks.0.img_mlp.0.weight"
    fast = int8_engine(model, backend)
    bundle, file = fast.engine.bundle, safetensors.torch.load_file(quantized_checkpoint("flux", form))
    assert torch.equal(bundle.section("bound")[name], file[name]) and file[name].dtype == torch.int8
    assert "int8" in summarize(bundle.path, fast.load_device, folders.cache()).rows["Precision"]
    assert_as_near_as_comfyui(fast, model, load("flux"))
    assert_as_near_as_comfyui(fast, model, load("flux"), **small(model, tokens=31))


def test_auto_widens_an_int8_file_to_over_twice_the_size_and_names_the_setting(comfyui, log):
    model = load_quantized("flux", "int8_convrot")
    narrow = folders.engine_path(export(model, "onnxruntime", precision="int8", **SMALL))
    assert "Set precision" not in log.text
    assert folders.engine_path(export(model, "onnxruntime", **SMALL)).stat().st_size > 2 * narrow.stat().st_size
    assert "Set precision to int8" in log.text


@INT8_FORMS
def test_a_lora_goes_into_an_int8_engine_and_comes_out_exactly(backend, form):
    model, lora = load_quantized("flux", form), lora_file(kohya("flux"))
    fast = int8_engine(model, backend)
    base = small_sample(fast)
    patched = assert_as_near_as_comfyui(*(with_lora(each, lora) for each in (fast, model, load("flux"))))
    assert_differs(patched, base)
    assert torch.equal(small_sample(fast), base) and torch.equal(small_sample(with_lora(fast, lora)), patched)


@pytest.mark.parametrize("form", [pytest.param("int8", marks=pytest.mark.full), "int8_convrot"])
@pytest.mark.full_on_gpu
@pytest.mark.full
def test_a_lora_that_was_exported_in_int8_stays_under_a_later_one(backend, form):
    first, second = (lora_file(kohya("flux", seed)) for seed in (1, 2))
    model, unrounded = with_lora(load_quantized("flux", form), first), with_lora(load("flux"), first)
    fast = int8_engine(model, backend)
    base = assert_as_near_as_comfyui(fast, model, unrounded)
    assert_differs(base, small_sample(load("flux")))
    assert_differs(assert_as_near_as_comfyui(*(with_lora(each, second) for each in (fast, model, unrounded))), base)
    assert torch.equal(small_sample(fast), base)


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.id) for case in CASES if case.quick and case.kind not in ("sd15", "svd", "flux")],
)
def test_each_transformer_is_exported_from_an_int8_file(case, backend):
    model = load_quantized(case.kind, "int8_convrot")
    assert_as_near_as_comfyui(int8_engine(model, backend, **case.export), model, load(case.kind), **case.inputs(model))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: load("flux"), "this model has none. Set it to auto or fp8"),
        (lambda: load_quantized("flux", "fp8_scaled"), "this model has none. Set it to auto or fp8"),
        (lambda: load("sd15"), "'unet'. Set precision to auto"),
    ],
    ids=["16-bit", "fp8", "unet"],
)
def test_int8_is_refused_for_any_other_model(comfyui, make, message):
    with pytest.raises(UnsupportedError, match=message):
        export(make(), "onnxruntime", precision="int8")
