"""Every row of the support table, and what is particular to each architecture."""

import re
from pathlib import Path

import comfy.ldm.pixart.pixartms
import pytest
import torch

from comfyui_tensorrt_anvil.arch import ARCHITECTURES, architecture_of
from comfyui_tensorrt_anvil.benchmarks.random_weights import attention_and_feed_forward, random_lora, weight_shapes
from comfyui_tensorrt_anvil.runtime.errors import OutOfProfileError, UnsupportedError

from support import (
    accelerate,
    assert_differs,
    assert_same_picture,
    engine,
    export,
    load,
    prompt,
    run_node,
    sample,
    share,
)
from support.adapters import lora_file, with_lora
from support.controls import Residuals, controlled
from support.table import BY_ID, CASES, noise, still, svd_clip, wan_clip

PIXART_SIZE = {"width": 320, "height": 256}  # it takes nothing much smaller


def each_case(is_quick):
    cases = [pytest.param(case, id=case.id, marks=() if is_quick(case) else pytest.mark.full) for case in CASES]
    return pytest.mark.parametrize("case", cases)


def lora_on(kind, in_adapter=False):
    shapes = weight_shapes(kind)
    names = [name for name in attention_and_feed_forward(shapes) if name.startswith("llm_adapter") == in_adapter]
    return lora_file(random_lora(shapes, names, rank=4, seed=1, strength=1.0))


@each_case(lambda case: case.quick and case.id not in ("sd15", "flux", "anima"))  # other tests export these
@pytest.mark.full_on_gpu
def test_export_load_and_refit(case, backend):
    model, fast, lora = load(case.kind), engine(case.kind, backend, **case.export), lora_on(case.kind)
    plain = assert_same_picture(fast, model, **case.inputs(model))
    assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora), **case.inputs(model)), plain)


@each_case(lambda case: case.id in ("sd35_medium", "wan21_i2v", "z_image"))
@pytest.mark.full_on_gpu
def test_accelerate(case, backend):
    model = with_lora(load(case.kind), lora_on(case.kind))
    fast = accelerate(model, backend, on_unsupported="error")
    assert_same_picture(fast, model, **case.inputs(model))
    assert share(fast) == 1


def test_the_table_covers_the_registry_and_is_the_one_in_the_docs(comfyui):
    models = [load(case.kind).model for case in CASES if case.quick]
    assert {type(architecture_of(model, model.diffusion_model)) for model in models} == set(ARCHITECTURES)
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| (.+?) \| `(\w+)` \|", page, re.MULTILINE) == [(case.title, case.id) for case in CASES]


@pytest.mark.full_on_gpu
def test_animas_text_adapter_travels_in_the_bundle_runs_once_per_prompt_and_takes_a_lora(backend):
    case = BY_ID["anima"]
    model, fast, lora = load("anima"), engine("anima", backend, **case.export), lora_on("anima", in_adapter=True)
    adapter, devices = fast.model.diffusion_model.llm_adapter, []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: devices.append(adapter.out_proj.weight.device) if module is adapter else None
    ):
        plain = sample(fast, **case.inputs(model))
    assert devices == [fast.load_device] * 2
    assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora), **case.inputs(model)), plain)
    assert torch.equal(sample(fast, **case.inputs(model)), plain)


@pytest.mark.parametrize("route", ["load", pytest.param("accelerate", marks=pytest.mark.full)])
@pytest.mark.full_on_gpu
def test_sd3_takes_controlnet_residuals_on_some_steps(route, backend):
    model = load("sd35_medium")
    fast = (
        engine("sd35_medium", backend, controlnet=True)
        if route == "load"
        else accelerate(model, backend, on_unsupported="error")
    )
    control = controlled(model, Residuals({"output": [None, (64, 128)]}), start=0.2)
    assert_differs(assert_same_picture(fast, model, **control), sample(model))


@pytest.mark.full_on_gpu
def test_skip_layer_guidance_costs_the_engines_nothing(backend):
    settings = {"layers": "0", "scale": 5.0, "start_percent": 0.0, "end_percent": 1.0}
    model = run_node("SkipLayerGuidanceSD3", model=load("sd35_medium"), **settings)
    fast = accelerate(model, backend)
    assert_differs(assert_same_picture(fast, model), sample(load("sd35_medium")))
    assert share(fast) == 1


@pytest.mark.full_on_gpu
def test_svd_names_the_clip_length_it_was_built_for(backend):
    fast = engine("svd", backend, **BY_ID["svd"].export)
    with pytest.raises(OutOfProfileError, match=r"25 frames \(it takes 14\).*frames = 25"):
        sample(fast, **svd_clip(25)(fast))


@pytest.mark.full
def test_wans_two_experts_share_their_engines_at_any_length(backend, empty_cache, log):
    for seed, frames in ((0, 3), (1, 1)):
        expert = load("wan22_i2v", seed)
        fast, inputs = accelerate(expert, backend, on_unsupported="error"), wan_clip()(expert)
        inputs["latent"]["samples"] = inputs["latent"]["samples"][:, :, :frames]
        assert_same_picture(fast, expert, **inputs)
        assert share(fast) == 1
    # The first other length showed that it varies.
    log.clear()
    assert_same_picture(fast, expert, **wan_clip()(expert))
    assert share(fast) == 1 and "Tracing" not in log.text and "Building" not in log.text


@pytest.mark.full_on_gpu
def test_qwens_references_and_their_timestep_both_count(backend):
    case = BY_ID["qwen_edit_2511"]
    model, fast = load(case.kind), engine(case.kind, backend, **case.export)
    # Large and faint, so that attention goes to them and their modulation decides what it finds.
    references = [noise(1, 16, 1, 64, 64) * 0.1]
    at_zero, at_the_step = (
        assert_same_picture(
            fast, model, **still(8, reference_latents=references, reference_latents_method=method)(model)
        )
        for method in ("index_timestep_zero", "index")
    )
    assert_differs(at_zero, at_the_step)
    assert_differs(at_zero, sample(model, **still(8)(model)))


def test_qwen_edits_image_tokens_fit_by_default(comfyui):
    case = BY_ID["qwen_edit_2511"]
    model = load(case.kind)
    assert_same_picture(engine(case.kind, "onnxruntime", **case.export), model, **still(1369 + 200)(model), steps=1)


@pytest.mark.full_on_gpu
def test_a_network_with_no_declaration_is_accelerated_and_not_exported(backend):
    model = with_lora(load("pixart"), lora_on("pixart"))
    fast = accelerate(model, backend, on_unsupported="error")
    first = assert_same_picture(fast, model, **PIXART_SIZE)
    assert_differs(assert_same_picture(fast, model, **PIXART_SIZE, positive=prompt(model, 3)), first)
    assert share(fast) == 1
    with pytest.raises(UnsupportedError, match=r"does not know the network of this PixArt.*Accelerate Model"):
        export(model, backend)


def branches_on_values(x, options):
    return x * 2 if x.mean() > 0 else -x


def reads_sigmas(x, options):
    return x * options["sigmas"][0] if "sigmas" in options else x


@pytest.mark.parametrize("step", [branches_on_values, reads_sigmas])
def test_what_no_graph_could_hold_costs_nothing_outside_the_blocks(comfyui, step):
    class Variant(comfy.ldm.pixart.pixartms.PixArtMS):
        def forward(self, x, timesteps, context, **kwargs):
            return super().forward(step(x, kwargs["transformer_options"]), timesteps, context, **kwargs)

    model = load("pixart")
    plain = sample(model, **PIXART_SIZE)
    model.model.diffusion_model.__class__ = Variant
    fast = accelerate(model, "onnxruntime")
    assert_differs(assert_same_picture(fast, model, **PIXART_SIZE), plain)
    assert share(fast) == 1
