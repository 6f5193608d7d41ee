"""Weights in every form, with LoRAs, offloaded, and changed while a sampler runs."""

import comfy.model_management
import comfy.sd
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.quantized_weights import FORMS
from comfyui_tensorrt_anvil.export.validate import relative_error

from support import (
    SIDE,
    accelerate,
    assert_differs,
    assert_matches,
    checkpoint,
    load,
    prompt,
    reasons,
    restart,
    run_node,
    sample,
    share,
    slow,
    slow_except,
)
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.networks import after_step, load_gguf, load_quantized, noise, on_engines, small, traces_and_builds

GGUF = ["Q8_0", "Q4_0"]
EVERY_FORM = ["bf16", *FORMS, *GGUF]
FURTHER = 1.25  # times as far from the unrounded result as ComfyUI is


def load_as(form, kind="flux", seed=0):
    if form == "bf16":  # The loader's node would widen it on a CPU.
        return comfy.sd.load_diffusion_model(str(checkpoint(kind, seed)), {"dtype": torch.bfloat16})
    return load_gguf(kind, form, seed) if form in GGUF else load_quantized(kind, form, seed)


def unrounded(kind="flux", seed=0):
    return run_node("ModelComputeDtype", model=load(kind, seed), dtype="fp32")


def strict(model, backend):
    return accelerate(model, backend, on_unsupported="error")


def quick(model):
    return sample(model, **small(model))


def as_near_as_comfyui(form, fast, model, exact, **settings):
    settings = settings or small(model)
    actual, own = sample(fast, **settings), sample(model, **settings)
    assert share(fast) == 1, reasons(fast)
    if form == "bf16":
        assert_matches(actual, own, model)
    else:
        assert relative_error(actual, exact) <= FURTHER * relative_error(own, exact)
    return actual


@pytest.mark.parametrize(
    ("kind", "form", "matmuls"),
    [
        *(("flux", form, "engine") for form in EVERY_FORM),
        *(slow("flux", form, "pytorch") for form in EVERY_FORM),
        *(slow("wan", form, each) for form in ("fp8_scaled", "int8_convrot") for each in ("engine", "pytorch")),
    ],
)
def test_each_form_matches_with_its_layers_inside_the_engines_or_between(kind, form, matmuls, backend, monkeypatch):
    monkeypatch.setenv("ANVIL_PRODUCTS", matmuls)
    model = load_as(form, kind)
    as_near_as_comfyui(form, strict(model, backend), model, quick(unrounded(kind)))


def merged(model, name):
    return with_lora(model, name), small(model)


def bypassed(model, name):
    return run_node("LoraLoaderBypassModelOnly", model=model, lora_name=name, strength_model=1.0), small(model)


def hooked(model, name):
    hooks = run_node("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
    return model, small(model, hooks=hooks)


# ComfyUI itself cannot apply a hook LoRA to weights that have scales, or to GGUF's.
LORAS = [(form, apply) for form in EVERY_FORM for apply in (merged, bypassed)]
LORAS += [(form, hooked) for form in ("bf16", "fp8")]


@pytest.mark.parametrize(
    ("form", "apply"),
    slow_except(LORAS, ("fp8_scaled", merged), ("int8_convrot", merged), ("fp8_scaled", bypassed), ("bf16", hooked)),
)
def test_a_lora_applies_to_each_form_and_leaves_nothing_behind(form, apply, backend):
    model, name = load_as(form), lora_file(kohya("flux"))
    fast, (reference, settings) = strict(model, backend), apply(unrounded(), name)
    exact, exact_without = sample(reference, **settings), quick(unrounded())
    actual = as_near_as_comfyui(form, apply(fast, name)[0], apply(model, name)[0], exact, **settings)
    without = as_near_as_comfyui(form, fast, model, exact_without)
    assert_differs(actual, without)
    assert relative_error(without, exact) > 2 * relative_error(actual, exact)


def test_another_checkpoint_a_merge_and_loras_on_either_side_need_no_trace_or_build(backend, log):
    model, other = load("sd15"), load("sd15", seed=1)
    base = on_engines(strict(model, backend), model, **small(model))
    log.clear()
    name = lora_file({**kohya("sd15"), **convolutions("sd15")})
    merge = run_node("ModelMergeSimple", model1=model, model2=other, ratio=0.5)
    for fast, expected in [
        (strict(other, backend), other),
        (strict(merge, backend), merge),
        (strict(with_lora(model, name), backend), with_lora(model, name)),
        (with_lora(strict(model, backend), name, -1), with_lora(model, name, -1)),
    ]:
        assert_differs(on_engines(fast, expected, **small(model)), base)
    on_engines(strict(model, backend), model, **small(model))
    assert traces_and_builds(log) == (0, 0)


@pytest.mark.parametrize("form", ["bf16", slow("fp8_scaled"), slow("int8")])
def test_engines_hold_no_weights_so_they_serve_a_second_checkpoint(form, backend, empty_cache, log, monkeypatch):
    monkeypatch.setenv("ANVIL_PRODUCTS", "engine")
    first, second = load_as(form), load_as(form, seed=1)
    picture = quick(strict(first, backend))
    assert all(traces_and_builds(log))
    plans = [path.read_bytes() for path in empty_cache.glob("*.plan")]
    if backend == "onnxruntime":  # TensorRT's plans have kernels too, which outweigh a narrow model
        assert 0 < sum(map(len, plans)) < first.model_size() / 10
    restart()
    assert_differs(as_near_as_comfyui(form, strict(second, backend), second, quick(unrounded(seed=1))), picture)
    assert traces_and_builds(log)[1] == 0


@pytest.fixture
def low_vram(comfyui, monkeypatch):
    """ComfyUI's own partial load, with room for a third of a model. It would never choose one on a CPU."""
    load_model = comfy.model_management.LoadedModel.model_load

    def load_partly(loaded, lowvram_model_memory=0, **settings):
        return load_model(loaded, max(loaded.model.model_size() / 3 - loaded.model.loaded_size(), 0.1), **settings)

    comfy.model_management.unload_all_models()
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", load_partly)
    yield
    comfy.model_management.unload_all_models()


@pytest.mark.parametrize(
    ("kind", "form"), [slow("sd15", "bf16"), ("flux", "bf16"), ("flux", "fp8_scaled"), slow("flux", "int8")]
)
def test_a_model_that_is_loaded_in_part_runs_on_engines_with_its_lora(kind, form, backend, low_vram):
    plain, name = load(kind) if kind == "sd15" else load_as(form), lora_file(kohya(kind))
    model, exact = with_lora(plain, name), quick(with_lora(unrounded(kind), name))
    actual = as_near_as_comfyui(form, strict(model, backend), model, exact)
    assert model.model.lowvram_patch_counter > 0 and model.loaded_size() < model.model_size() / 2
    assert_differs(actual, quick(plain))


def test_a_model_that_is_offloaded_while_it_samples_stays_on_engines(backend):
    model = with_lora(load("sd15"), lora_file(kohya("sd15")))
    fast = strict(model, backend)
    offloading = after_step(1, fast, lambda: offloading.partially_unload(fast.offload_device, fast.model_size()))
    actual = sample(offloading)
    assert share(fast) == 1 and model.model.lowvram_patch_counter > 0
    comfy.model_management.unload_all_models()
    assert_matches(actual.flatten(1), on_engines(fast, model), model)


def moved(layer):
    old = layer.weight.data
    layer.weight.data = old * -9
    old.fill_(torch.nan)  # what a stale pointer would read


def bias_added_to(layer):
    layer.bias = torch.nn.Parameter(layer.bias + 9 * noise(1, len(layer.bias)).to(layer.bias), requires_grad=False)


def bias_removed(layer):
    layer.bias = None


def given_a_weight_function(layer):
    layer.weight_function = [lambda weight: weight * -9]


@pytest.mark.parametrize("change", [moved, bias_added_to, bias_removed, given_a_weight_function])
def test_a_layer_that_changes_while_a_sampler_runs_is_followed(change, backend):
    @torch.inference_mode()
    def changing(model):
        layer = model.model.diffusion_model.double_blocks[0].img_mlp[2]
        layer.weight.data = layer.weight.data.clone()  # not a view of the file
        layer.bias.data = layer.bias.data * 30
        return after_step(1, model, lambda: change(layer))

    model, unchanged = changing(load("flux")), changing(load("flux"))
    unchanged.model_options.pop("sampler_post_cfg_function")
    fast = changing(strict(load("flux"), backend))
    assert_differs(on_engines(fast, model, **small(model)), quick(unchanged).flatten(1))


def test_a_lora_that_comfyui_merges_while_a_sampler_runs_is_followed(backend):
    model = load("sd15")
    other = with_lora(model, lora_file(kohya("sd15")))

    def merging(patcher):
        return after_step(1, patcher, lambda: comfy.model_management.load_models_gpu([other]))

    assert_differs(on_engines(merging(strict(model, backend)), merging(model)), sample(model).flatten(1))


def test_two_models_take_turns_on_the_same_engines(backend):
    models = [load("sd15"), load("sd15", seed=1)]
    fast = [strict(model, backend) for model in models]

    def in_turns(first, second):
        inner = []
        return quick(after_step(1, first, lambda: inner.append(quick(second)))), inner[0]

    for actual, expected in zip(in_turns(*fast), in_turns(*models), strict=True):
        assert_matches(actual, expected, models[0])
    assert list(map(share, fast)) == [1, 1]


def test_a_lora_that_widens_a_layer_outside_the_blocks_costs_nothing(backend):
    """As Flux's Canny and Depth LoRAs do."""
    model = load("flux")
    network = model.model.diffusion_model
    rows, columns = network.img_in.weight.shape
    (norm,) = network.single_blocks[0].norm.key_norm.state_dict().values()
    lora = {
        "img_in.lora_A.weight": 0.1 * noise(1, 4, 2 * columns),
        "img_in.lora_B.weight": noise(2, rows, 4),
        "single_blocks.0.norm.key_norm.scale": norm.detach().cpu().clone(),
    }
    name, image = lora_file(lora), noise(3, 1, 16, SIDE // 8, SIDE // 8)
    prompts = {key: prompt(model, seed, concat_latent_image=image) for key, seed in (("positive", 1), ("negative", 2))}
    actual = on_engines(with_lora(strict(model, backend), name), with_lora(model, name), **prompts)
    assert_differs(actual, sample(model).flatten(1))
