"""What later ComfyUI releases do. Each test runs where COMFYUI_PATH has that."""

import functools
import json

import comfy.ldm.modules.attention as attention
import comfy.sd
import pytest
import torch
from comfy.cli_args import args
from comfy_extras import nodes_model_advanced

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.export.trace.attention import plain_attention_in
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import (
    accelerate,
    assert_matches,
    engine,
    load,
    load_file,
    model_folder,
    run_node,
    sample,
    share,
    unique,
)
from support.tiny import picture_of, tiny_vae
from support.vaes import accelerate_vae, vae_calls


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this ComfyUI has no {name}")


@needs(attention, "AttentionTensorContainer")
def test_attention_takes_its_inputs_in_containers_and_with_grouped_heads():
    q, (k, v) = torch.randn(2, 5, 32), torch.randn(2, 2, 7, 16)
    expected = attention.attention_basic(q, k, v, 4, enable_gqa=True)
    with plain_attention_in(attention.CrossAttention(8)):
        actual = attention.optimized_attention(*map(attention.AttentionTensorContainer, (q, k, v)), 4, enable_gqa=True)
    torch.testing.assert_close(actual, expected)


@needs(args, "use_ck_attention")
def test_a_unet_says_that_it_goes_without_the_int8_attention_of_the_flag(comfyui, monkeypatch, log):
    fast = engine("sd15", "onnxruntime")
    monkeypatch.setattr(args, "use_ck_attention", True)
    sample(fast)
    assert log.text.count("ComfyUI uses comfy-kitchen's INT8 attention, but this engine has its own") == 1


@needs(args, "use_ck_attention")
@pytest.mark.gpu
def test_a_transformer_uses_the_int8_attention_of_the_flag(comfyui, monkeypatch, log):
    monkeypatch.setenv("ANVIL_PRODUCTS", "engine")
    monkeypatch.setattr(args, "use_ck_attention", True)
    fast, model = engine("flux", "tensorrt_rtx", filename_prefix=unique("int8")), load("flux").clone()
    # PyTorch chose its attention at import, before the flag was set.
    options, int8 = model.model_options["transformer_options"], attention.attention_comfy_kitchen_int8
    options["optimized_attention_override"] = lambda chosen, *given, **named: int8(*given, **named)
    assert_matches(rounded := sample(fast), sample(model), model)
    assert "has its own, exact attention" not in log.text
    monkeypatch.setattr(args, "use_ck_attention", False)
    assert relative_error(rounded, sample(engine("flux", "tensorrt_rtx", filename_prefix=unique("exact")))) > 0


@needs(attention, "ComfyAttention")
@pytest.mark.gpu
def test_an_attention_that_the_checkpoint_chooses_for_a_layer_is_not_dropped(comfyui):
    config = torch.tensor(list(json.dumps({"attention": "comfy_kitchen_int8"}).encode()), dtype=torch.uint8)
    weights = {**random_checkpoint("flux"), "double_blocks.0.comfy_attention.config": config}
    model = load_file(save(weights, model_folder("diffusion_models") / f"{unique('chosen')}.safetensors"))
    (chosen,) = (each for each in model.model.diffusion_model.double_blocks[0].children() if hasattr(each, "function"))
    fast, int8, used = accelerate(model, "tensorrt_rtx", on_unsupported="error"), chosen.function, []
    chosen.function = functools.wraps(int8)(lambda *given, **named: used.append(None) or int8(*given, **named))
    expected, in_pytorch = sample(model), len(used)
    sample(fast)  # its trials make calls of their own
    used.clear()
    assert_matches(sample(fast), expected, model)
    assert len(used) == in_pytorch > 0 and share(fast) == 1


@needs(nodes_model_advanced, "ModelAttentionBackend")
def test_the_attention_that_a_node_chooses_is_not_dropped(comfyui):
    def choosing(model):
        return run_node("ModelAttentionBackend", model=model, attention="pytorch attention")

    model = load("sd15")
    fast = choosing(accelerate(model, "onnxruntime"))
    assert_matches(sample(fast), sample(choosing(model)), model)
    assert share(fast) == 1
    with pytest.raises(UnsupportedError, match="optimized_attention_override"):
        sample(choosing(engine("sd15", "onnxruntime")))


@needs(comfy.sd.VAE, "clone")
def test_a_clone_of_an_accelerated_vae_keeps_its_engines(comfyui):
    clone = accelerate_vae(tiny_vae(), "onnxruntime").clone()
    assert relative_error(picture_of(clone), picture_of(tiny_vae())) < 1e-4 and vae_calls(clone, "decoder") == (1, 0)
