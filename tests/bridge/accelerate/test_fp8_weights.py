"""A 16-bit model turned into ComfyUI's own FP8 layers, run in PyTorch."""

import gc
import weakref

import comfy.memory_management
import comfy.sd
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.quant_ops import QuantizedTensor

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint
from comfyui_tensorrt_anvil.bridge.accelerate.fp8 import in_fp8 as convert
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import load, prompt, run_node, sample, slow
from support.adapters import kohya, lora_file, with_lora
from support.networks import load_quantized
from support.table import BY_ID

pytestmark = pytest.mark.usefixtures("comfyui")
in_fp8 = torch.inference_mode()(convert)  # as in a node
LAYER = "diffusion_model.double_blocks.0.img_mlp.0"
NEAR = 0.1


def weight(model, layer=LAYER):
    return model.model.get_submodule(layer).weight


def assert_follows(actual, expected, without):
    assert relative_error(actual, expected) < NEAR < relative_error(actual, without) / 2


def bypassed(model, name):
    return run_node("LoraLoaderBypassModelOnly", model=model, lora_name=name, strength_model=1.0)


@pytest.mark.parametrize("kind", ["flux", "wan", *map(slow, ["sd35_medium", "z_image", "anima"])])
def test_the_picture_is_near_the_16_bit_one_and_the_source_is_unchanged(kind):
    model = load(kind)
    inputs = BY_ID[kind].inputs(model)
    expected, small = sample(model, **inputs), in_fp8(model)
    assert 1e-4 < relative_error(sample(small, **inputs), expected) < NEAR
    assert small.model_size() < model.model_size()
    assert torch.equal(sample(model, **inputs), expected)


def test_only_the_blocks_are_quantized():
    small = in_fp8(load("flux"))
    assert weight(small).storage_dtype == torch.float8_e4m3fn
    assert not isinstance(weight(small, "diffusion_model.img_in"), QuantizedTensor)


def test_a_lora_applies_before_and_after_and_does_not_quantize_again():
    model, name = load("flux"), lora_file(kohya("flux"))
    plain, patched = sample(model), with_lora(model, name)
    expected = sample(patched)  # which leaves its weights in the shared model
    before, small = in_fp8(patched), in_fp8(model)
    assert before.model is small.model
    assert_follows(sample(before), expected, plain)
    assert_follows(sample(small), plain, expected)
    assert_follows(sample(with_lora(small, name)), expected, plain)


def test_the_prediction_type_and_the_options_carry_over():
    model = load("flux")
    patched = run_node("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)
    expected = sample(patched)
    assert_follows(sample(in_fp8(patched)), expected, plain := sample(model))
    assert_follows(sample(in_fp8(model)), plain, expected)
    negated = model.clone()
    # Like many patches, it holds on to its MODEL.
    negated.set_model_sampler_post_cfg_function(lambda given: -given["denoised"] if negated else None)
    assert_follows(sample(in_fp8(negated)), sample(negated), plain)


def test_a_schedule_that_the_loader_chose_carries_over():
    model = load("flux")
    plain = sample(model)
    chosen = run_node("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)
    model.model.model_sampling = chosen.get_model_object("model_sampling")
    assert_follows(sample(in_fp8(model)), sample(model), plain)


def test_a_bypass_lora_is_refused_before_and_works_after():
    model, name = load("flux"), lora_file(kohya("flux"))
    plain, patched = sample(model), bypassed(model, name)
    with pytest.raises(UnsupportedError, match=r"'bypass_lora' of its injections.*after Accelerate Model"):
        in_fp8(patched)
    expected = sample(patched)  # which leaves its methods on the shared layers
    assert_follows(sample(bypassed(in_fp8(model), name)), expected, plain)


def test_a_compiled_model_is_refused():
    with pytest.raises(UnsupportedError, match="tied to the old layers"):
        in_fp8(run_node("TorchCompileModel", model=load("flux"), backend="inductor"))


def test_a_hook_on_a_layer_is_refused():
    model = load("flux")
    model.model.get_submodule(LAYER).register_forward_hook(lambda layer, inputs, output: -output)
    with pytest.raises(UnsupportedError, match=f"forward hook.*{LAYER}"):
        in_fp8(model)


def test_a_hook_lora_stops_with_a_next_step():
    small = in_fp8(load("flux"))
    hooks = run_node("CreateHookLoraModelOnly", lora_name=lora_file(kohya("flux")), strength_model=1.0)
    expected = sample(small)
    with pytest.raises(UnsupportedError, match=r"hook LoRA.*ordinary LoRA"):
        sample(small, positive=prompt(small, 1, hooks=hooks))
    assert torch.equal(sample(small), expected)


def test_a_model_that_comfyui_loads_again_stays_in_fp8():
    small = in_fp8(with_lora(load("flux"), lora_file(kohya("flux"))))
    with torch.inference_mode():
        again = small.deepclone_multigpu()
        assert isinstance(weight(small.cached_patcher_init[0](disable_dynamic=True)), QuantizedTensor)
    assert again.model is not small.model
    assert torch.equal(sample(again), sample(small))


def test_layers_that_start_without_weights_as_under_dynamic_vram_give_the_same(monkeypatch):
    expected = sample(in_fp8(load("flux")))
    with monkeypatch.context() as dynamic:
        dynamic.setattr(comfy.memory_management, "aimdo_enabled", True)
        small = in_fp8(comfy.sd.load_diffusion_model_state_dict(random_checkpoint("flux")))
    assert torch.equal(sample(small), expected)


def test_it_is_freed_with_its_source():
    model = load("flux")
    converted = weakref.ref(in_fp8(model).model)
    gc.collect()
    assert converted() is not None
    del model
    gc.collect()
    gc.collect()
    assert converted() is None


def test_a_plain_fp8_file_keeps_its_values():
    model = load_quantized("flux", "fp8")
    small = in_fp8(model)
    assert isinstance(weight(small), QuantizedTensor)
    assert torch.equal(weight(small).dequantize().float(), weight(model).float())
    assert relative_error(sample(small), sample(model)) < NEAR


@pytest.mark.parametrize("form", ["fp8_scaled", "int8"])
def test_a_quantized_model_is_returned_as_it_is(form):
    model = load_quantized("flux", form)
    assert in_fp8(model) is model


def test_a_unet_is_refused():
    with pytest.raises(UnsupportedError, match=r"transformer models.*auto"):
        in_fp8(load("sd15"))


@pytest.mark.skipif(not hasattr(attention, "ComfyAttention"), reason="needs a newer ComfyUI")
def test_the_attention_that_a_file_chooses_carries_over():
    def choices(model):
        return [each for each in model.model.modules() if isinstance(each, attention.ComfyAttention)]

    model = load("wan")
    choices(model)[0].config = {"attention": "comfy_kitchen_int8"}
    assert choices(in_fp8(model))[0].config == {"attention": "comfy_kitchen_int8"}
