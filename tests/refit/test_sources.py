"""Model files as people have them: each is converted correctly, or refused before any long work."""

import dataclasses
import re

import comfy.ops
import comfy.quant_ops
import comfy.sd
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.bundle import export_bundle
from comfyui_tensorrt_anvil.export.resources import Needs, require_room
from comfyui_tensorrt_anvil.export.trace import attention as plain_attention
from comfyui_tensorrt_anvil.export.vae.source import VaeSource
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.backends.choice import open_backend
from comfyui_tensorrt_anvil.runtime.errors import AnvilError, ShortageError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import (
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    checkpoint,
    export,
    files_under,
    load,
    load_file,
    model_folder,
    run_node,
    sample,
    share,
    unique,
)
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.graphs import spec_for
from support.raw_bundles import json_tensor
from support.vaes import load_vae


@pytest.mark.parametrize("suffix", [".safetensors", pytest.param(".ckpt", marks=pytest.mark.full)])
def test_a_whole_checkpoint_is_exported_and_found_again_for_a_lora(comfyui, suffix):
    weights = {
        f"model.diffusion_model.{name}": weight.float() for name, weight in random_checkpoint("sd15", 21).items()
    }
    path = model_folder("checkpoints") / f"{unique('whole')}{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    save(weights, path) if suffix == ".safetensors" else torch.save({"state_dict": weights}, path)
    model, lora = run_node("CheckpointLoaderSimple", ckpt_name=path.name), lora_file(convolutions("sd15"))
    fast = run_node("AnvilLoad", engine_name=export(model, "onnxruntime"))
    assert_same_picture(fast, model)
    assert_same_picture(with_lora(fast, lora), with_lora(model, lora))


def as_fp8(weights, scaled):
    """An fp8 file, and a 16-bit file of the values that it stands for."""
    packed, plain = dict(weights), dict(weights)
    for name in [name for name, weight in weights.items() if weight.ndim == 2]:
        # A power of two, so that the 16-bit file is exact.
        scale = torch.tensor(2.0**-8 if scaled else 1.0)
        packed[name] = (weights[name].float() / scale).to(torch.float8_e4m3fn)
        plain[name] = (packed[name].float() * scale).to(weights[name].dtype)
        if scaled:
            packed[name.removesuffix("weight") + "scale_weight"] = scale
    if scaled:
        packed["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    return packed, plain


@pytest.mark.parametrize("scaled", [pytest.param(False, marks=pytest.mark.full), True], ids=["fp8", "scaled fp8"])
@pytest.mark.full_on_gpu
def test_fp8_files_are_converted_by_export_and_never_misread_by_accelerate(scaled, backend):
    weights = {
        name: weight.to(torch.float8_e4m3fn).to(weight.dtype) for name, weight in random_checkpoint("flux", 22).items()
    }
    model, plain = (
        load_file(save(each, model_folder("diffusion_models") / f"{unique('fp8')}.safetensors"))
        for each in as_fp8(weights, scaled)
    )
    fast, lora = run_node("AnvilLoad", engine_name=export(model, backend)), lora_file(kohya("flux"))
    picture = assert_same_picture(fast, model)
    assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(plain, lora)), picture)

    accelerated = accelerate(model, backend, on_unsupported="error")
    assert_matches(sample(accelerated), sample(model), model)
    assert share(accelerated) == 1


class Packed(torch.Tensor):
    """Bytes that only their loader's layers can read, as a GGUF loader keeps them."""


class PackingOps(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, state, prefix, *args):
            super()._load_from_state_dict(state, prefix, *args)
            self.shape = self.weight.shape
            self.weight = torch.nn.Parameter(self.weight.float().flatten().view(torch.uint8).as_subclass(Packed), False)

        def forward(self, x):
            weight = self.weight.as_subclass(torch.Tensor).view(torch.float32).view(self.shape)
            return torch.nn.functional.linear(x, weight.to(x), self.bias if self.bias is None else self.bias.to(x))


def test_packed_weights_are_refused_by_export_before_any_long_work_and_accelerated(comfyui, empty_cache):
    model = comfy.sd.load_diffusion_model(str(checkpoint("sd15")), {"custom_operations": PackingOps})
    with pytest.raises(UnsupportedError, match=r"'time_embed.0.weight' is kept packed.*Packed.*\.safetensors"):
        export(model, "onnxruntime")
    assert not empty_cache.exists()
    fast = accelerate(model, "onnxruntime")
    assert_matches(sample(fast), sample(load("sd15")), model)
    assert share(fast) == 1


def test_a_quantised_layers_input_scale_is_not_dropped(comfyui):
    model = load("flux")
    model.model.diffusion_model.img_in.pre_quant_scale = torch.full((64,), 2.0)
    with pytest.raises(UnsupportedError, match=r"'img_in' is quantised with a pre_quant_scale"):
        export(model, "onnxruntime")


def test_a_build_that_cannot_fit_is_refused_with_the_figures(backend, tmp_path):
    device = load("sd15").load_device
    require_room(Needs(1, 1, 1), device, tmp_path / "not yet there")
    for needs, name in [
        (Needs(10**15, 0, 0), "RAM"),
        (Needs(0, 0, 10**15), "disk space"),
        (Needs(0, 10**15, 0), "VRAM"),
    ]:
        if name != "VRAM" or device.type == "cuda":
            with pytest.raises(AnvilError, match=rf"1000000\.0 GB of {name}.*\([\d.]+ [GM]B free\)"):
                require_room(needs, device, tmp_path)


def test_an_export_that_needs_more_ram_than_there_is_stops_before_it_converts_or_traces(comfyui, empty_cache, tmp_path):
    model = load("sd15")
    spec = spec_for(model, torch.float16)
    huge = dataclasses.replace(
        spec, weights={name: weight.expand(10**7, *weight.shape) for name, weight in spec.weights.items()}
    )
    opened = open_backend("onnxruntime", model.load_device, folders.cache())
    with pytest.raises(AnvilError, match=r"needs at least \d+\.\d GB of RAM"):
        export_bundle(model, huge, "refit", opened, tmp_path, "", folders.cache(), ignore_progress, print, print)
    assert list(tmp_path.iterdir()) == []


def test_models_that_the_server_has_unloaded_between_prompts_can_be_exported(comfyui):
    model, vae = load("sd15"), load_vae("wan")
    before = export(model, "onnxruntime"), VaeSource(vae).digest("decoder", torch.float32)
    for network in (model.model, vae.first_stage_model):
        network.double().float()  # outside inference mode, as a move to another device is then
    assert (export(model, "onnxruntime"), VaeSource(vae).digest("decoder", torch.float32)) == before


def quantized(weights, name):
    """As ComfyUI's own quantizer writes a transformer's blocks."""
    packed, layout = dict(weights), comfy.quant_ops.QUANT_ALGOS[name]["comfy_tensor_layout"]
    for key in [key for key, weight in weights.items() if weight.ndim == 2 and "_blocks." in key]:
        packed |= comfy.quant_ops.QuantizedTensor.from_float(weights[key], layout).state_dict(key)
        packed[key.removesuffix("weight") + "comfy_quant"] = json_tensor({"format": name})
    return packed


@pytest.mark.parametrize("name", [pytest.param("int8_tensorwise", marks=pytest.mark.full), "nvfp4"])
@pytest.mark.full_on_gpu
def test_a_quantized_file_is_widened_with_a_notice_and_an_error_against_comfyuis_own_result(name, backend, log):
    file = model_folder("diffusion_models") / f"{unique(name)}.safetensors"
    model = load_file(save(quantized(random_checkpoint("flux", 23), name), file))
    fast = run_node("AnvilLoad", engine_name=export(model, backend))
    assert re.search(f"weights are {name}, and the engine's are b?float.*against what ComfyUI computes", log.text)
    # One step without CFG is one call of the network.
    off = relative_error(sample(fast, steps=1, cfg=1.0), sample(model, steps=1, cfg=1.0))
    shown = fast.engine.bundle.manifest.error
    assert off < 0.05 and off / 3 - 1e-4 < shown < 3 * off + 1e-4
    assert name == "nvfp4" or off > 1e-3  # where its kernels are missing, ComfyUI widens nvfp4 too


@pytest.mark.parametrize("side", [16384, 4096])
def test_a_size_whose_activations_cannot_fit_is_refused_before_any_long_work(backend, side):
    rows, prefix = 2 if backend == "onnxruntime" else 256, unique("huge")
    with pytest.raises(
        ShortageError, match=rf"{side}x{side} with a batch of {rows} needs at least [\d.]+ [GM]B of V?RAM"
    ):
        export(load("sd15"), backend, width=side, height=side, batch_size=rows, filename_prefix=prefix + "/")
    assert files_under(prefix) == []


def test_cancel_is_heard_in_the_middle_of_a_large_attention(monkeypatch):
    monkeypatch.setattr(plain_attention, "_SCORES_AT_ONCE", 2 * 40 * 16)
    (q, k, v), asked = torch.randn(3, 1, 2, 40, 8), []
    output = plain_attention.in_parts(lambda: asked.append(None))(q, k, v, attn_mask=None, scale=0.3)
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.3))
    assert len(asked) == 3
