import copy
import re

import comfy.model_management
import comfy.samplers
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from comfyui_tensorrt_anvil.bridge import folders, live_engines
from comfyui_tensorrt_anvil.bridge.live_engines import EngineFamily, unload_live_engines
from comfyui_tensorrt_anvil.bridge.paged_weights import joined
from comfyui_tensorrt_anvil.bridge.resident_weights import ResidentWeights
from comfyui_tensorrt_anvil.export import verify
from comfyui_tensorrt_anvil.export.twin import weights_of
from comfyui_tensorrt_anvil.runtime.backends import open_backend
from comfyui_tensorrt_anvil.runtime.errors import BackendError, UnsupportedError
from comfyui_tensorrt_anvil.runtime.profile import Size

from support import (
    SIDE,
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    calls,
    engine,
    load,
    prompt,
    run_node,
    sample,
)
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.graphs import spec_for


def builds(log):
    count = log.text.count("Building an engine")
    log.clear()
    return count


def on_the_engine(fast, model, **settings):
    picture = assert_same_picture(fast, model, **settings)
    assert calls(fast)[0] > 0 and calls(fast)[1] == 0
    return picture


def during_step_two(model, action):
    """The model, with `action` done after its first call."""
    model, done = model.clone(), []

    def after_cfg(args):
        if not done:
            done.append(action())
        return args["denoised"]

    model.set_model_sampler_post_cfg_function(after_cfg)
    return model


@pytest.mark.parametrize("kind", ["sd15", pytest.param("sdxl", marks=pytest.mark.full_on_gpu), "flux"])
def test_the_same_picture_with_the_input_left_untouched(kind, backend):
    model = load(kind)
    before, attributes = sample(model), set(vars(model.model.diffusion_model))
    fast = accelerate(model, backend)
    assert_matches(sample(fast), before, model)
    assert calls(fast) == (3, 0)
    assert_matches(sample(model), before, model)  # on a GPU, PyTorch's first run differs from later ones
    assert (model.wrappers, model.callbacks, set(vars(model.model.diffusion_model))) == ({}, {}, attributes)


def test_another_checkpoint_a_merge_and_loras_on_either_side_need_no_build(backend, log):
    model, other = load("sd15"), load("sd15", seed=1)
    base = sample(accelerate(model, backend))
    unload_live_engines()  # as a restart would
    log.clear()
    name = lora_file({**kohya("sd15"), **convolutions("sd15")})
    merged = run_node("ModelMergeSimple", model1=model, model2=other, ratio=0.5)
    for fast, expected in [
        (accelerate(other, backend), other),
        (accelerate(merged, backend), merged),
        (accelerate(with_lora(model, name), backend), with_lora(model, name)),
        (with_lora(accelerate(model, backend), name, -1), with_lora(model, name, -1)),
    ]:
        assert_differs(on_the_engine(fast, expected), base)
    assert torch.equal(sample(accelerate(model, backend)), base)
    assert builds(log) == 0


@pytest.mark.parametrize("kind", ["sd15", "flux"])
def test_new_sizes_batches_and_prompts_need_no_build(kind, backend, log):
    model = load(kind)
    fast = accelerate(model, backend)
    sample(fast)
    log.clear()
    on_the_engine(fast, model, width=200, height=72, batch=5, steps=2)
    on_the_engine(fast, model, positive=prompt(model, 1, 6 * 77), negative=prompt(model, 2, 8 * 77), steps=2)
    assert builds(log) == 0


@pytest.mark.full_on_gpu
def test_a_size_beyond_the_usual_range_gets_a_wider_engine_that_the_usual_sizes_leave_alone(backend):
    model = load("flux")
    fast = accelerate(model, backend)
    for width, rows in ((SIDE, 2), (2560, 1), (SIDE, 2)):
        on_the_engine(fast, model, width=width, height=SIDE, steps=2)
        assert next(reversed(live_engines._loaded.values())).manifest.profile.max.rows == rows


@pytest.mark.full_on_gpu
def test_exact_shapes_build_once_for_each_size(backend, log, empty_cache):
    model = load("sdxl")
    fast = accelerate(model, backend, shapes="exact")
    for width, expected_builds in ((SIDE, 1), (72, 1), (SIDE, 0)):
        on_the_engine(fast, model, width=width)
        assert builds(log) == expected_builds


@pytest.mark.parametrize("change", [{"version": "0.1"}, {"gpu": "another GPU"}])
def test_another_backend_version_or_gpu_builds_again(comfyui, change):
    model = load("sd15")
    sample(accelerate(model, "onnxruntime"))
    spec, said = spec_for(model, torch.float32), []
    weights = {name: weight.detach() for name, weight in weights_of(model.model.diffusion_model).items()}
    opened = open_backend("onnxruntime", model.load_device, folders.cache())
    for expected_builds in (0, 1):
        family = EngineFamily(spec.architecture, spec.twin, spec.dtype, weights, opened, "any", folders.cache())
        assert (
            family.obtain(Size(2, SIDE, SIDE, 77), False, weights, said.append).manifest.built_with == opened.built_with
        )
        assert len(said) == expected_builds
        opened.built_with = opened.built_with._replace(**change)


def test_a_weight_that_is_a_plain_attribute_is_watched_like_the_others(comfyui):
    model, network = load("sd15").model, torch.nn.Sequential(torch.nn.Linear(2, 2))
    del network[0].weight
    network[0].weight = torch.ones(2, 2)
    weights = ResidentWeights(
        model, network, {"0.weight": torch.empty(2, 2), "0.bias": torch.empty(2)}, torch.device("cpu")
    )
    assert weights.start_call(model)
    network[0].weight = torch.zeros(2, 2)
    assert not weights.start_call(model)


def test_weights_that_move_in_the_middle_of_a_run_are_followed(backend):
    model = load("sd15")
    weight = model.model.diffusion_model.out[2].weight
    original = weight.detach().clone()

    def move():
        old = weight.data
        weight.data = old * 2
        old.fill_(torch.nan)  # what a stale pointer would read

    fast = during_step_two(accelerate(model, backend), move)
    actual = sample(fast)
    assert calls(fast) == (3, 0)
    with torch.inference_mode():
        weight = model.model.diffusion_model.out[2].weight
        weight.copy_(original)
    assert_matches(actual, sample(during_step_two(model, move)), model)


def test_a_repatch_in_the_middle_of_a_run_is_followed(backend):
    model = load("sd15")
    other = with_lora(model, lora_file(kohya("sd15")))

    def repatch():
        comfy.model_management.load_models_gpu([other])

    fast = during_step_two(accelerate(model, backend), repatch)
    assert_differs(on_the_engine(fast, during_step_two(model, repatch)), sample(model))


def test_a_layer_that_is_gone_when_the_weights_are_bound_again_goes_to_pytorch(backend, log):
    model = load("sd15")
    layers, other = model.model.diffusion_model.out, with_lora(model, lora_file(kohya("sd15")))
    norm = layers[0]

    def repatch_and_remove():
        comfy.model_management.load_models_gpu([other])
        layers[0] = torch.nn.Identity()

    def sampled(patcher):
        try:
            return sample(patcher)
        finally:
            layers[0] = norm

    fast = during_step_two(accelerate(model, backend), repatch_and_remove)
    assert_matches(sampled(fast), sampled(during_step_two(model, repatch_and_remove)), model)
    assert calls(fast) == (1, 2) and "the removal of 'out.0.weight'" in log.text


def test_a_bias_that_is_removed_in_the_middle_of_a_run_goes_to_pytorch(backend, log):
    model = load("sd15")
    layer = model.model.diffusion_model.out[2]
    bias = layer.bias

    def sampled(patcher):
        try:
            return sample(patcher)
        finally:
            layer.bias = bias

    def remove():
        layer.bias = None

    fast = during_step_two(accelerate(model, backend), remove)
    assert_matches(sampled(fast), sampled(during_step_two(model, remove)), model)
    assert calls(fast) == (1, 2) and "the removal of 'out.2.bias'" in log.text


def test_a_weight_function_that_is_added_in_the_middle_of_a_run_goes_to_pytorch(backend, log):
    model = load("sd15")
    layer = model.model.diffusion_model.out[2]

    def sampled(patcher):
        try:
            return sample(patcher)
        finally:
            layer.weight_function = []

    def negate():
        layer.weight_function = [torch.neg]

    fast = during_step_two(accelerate(model, backend), negate)
    actual = sampled(fast)
    assert_matches(actual, sampled(during_step_two(model, negate)), model)
    assert_differs(actual, sample(model))
    assert calls(fast) == (1, 2) and "not all in VRAM" in log.text


def test_offloaded_weights_go_to_pytorch_with_one_notice_and_then_come_back(backend, log):
    model = with_lora(load("sd15"), lora_file(kohya("sd15")))
    expected, fast = sample(model), accelerate(model, backend)
    offloading = during_step_two(fast, lambda: offloading.partially_unload(fast.offload_device, fast.model_size()))
    assert_matches(sample(offloading), expected, model)
    assert calls(fast) == (1, 2) and log.text.count("not all in VRAM") == 1
    comfy.model_management.unload_all_models()
    on_the_engine(fast, model)


def test_two_models_take_turns_on_one_engine(backend):
    models = [load("sd15"), load("sd15", seed=1)]
    fast = [accelerate(model, backend) for model in models]

    def in_turns(first, second):
        inner = []
        return sample(during_step_two(first, lambda: inner.append(sample(second)))), inner[0]

    for actual, expected in zip(in_turns(*fast), in_turns(*models), strict=True):
        assert_matches(actual, expected, models[0])
    assert [calls(each) for each in fast] == [(3, 0), (3, 0)]


def test_fp8_weights_go_to_pytorch_with_the_reason(backend):
    load("flux")
    model = run_node("UNETLoader", unet_name="flux-0.safetensors", weight_dtype="fp8_e4m3fn")
    with pytest.raises(UnsupportedError, match=r"stored as float8_e4m3fn.*AnvilExport"):
        sample(accelerate(model, backend, on_unsupported="error"))


def test_an_engine_passes_through_and_a_second_node_replaces_the_first(comfyui):
    loaded = engine("sd15", "onnxruntime")
    assert accelerate(loaded, "auto") is loaded
    first = accelerate(load("sd15"), "auto")
    second = accelerate(first, "auto")
    sample(second)
    assert (calls(first), calls(second)) == ((0, 0), (3, 0))


def test_unloading_models_unloads_their_engines(backend):
    fast = accelerate(load("sd15"), backend)
    sample(fast)
    assert live_engines._loaded
    comfy.model_management.unload_all_models()
    assert not live_engines._loaded


def test_a_failed_build_is_repeated_with_other_patches_but_not_at_other_steps_and_sizes(comfyui, log, empty_cache):
    model = load("sd15")
    fast = accelerate(model, "onnxruntime")
    spoiled = fast.clone()
    spoiled.add_patches({"diffusion_model.out.2.bias": (torch.full((4,), torch.inf),)})
    for width in (SIDE, 72):
        sample(spoiled, width)
        assert calls(spoiled) == (0, 3)
    assert "non-finite" in log.text and builds(log) == 1
    on_the_engine(fast, model)


@pytest.mark.parametrize(("failure", "is_repeated"), [("does not match PyTorch", True), ("no kernel", False)])
def test_only_a_failed_check_is_repeated_without_the_lora(comfyui, log, empty_cache, monkeypatch, failure, is_repeated):
    def fail_to_build(*given):
        raise BackendError(failure)

    model = load("sd15")
    fast = accelerate(model, "onnxruntime")
    with monkeypatch.context() as patch:
        if is_repeated:
            patch.setattr(verify, "error_limit", lambda *given: -1)
        else:
            patch.setattr(live_engines, "build_checked", fail_to_build)
        sample(with_lora(fast, lora_file(kohya("sd15", 1))))
    assert failure in log.text and builds(log) == 1
    assert_same_picture(fast, model)
    assert (calls(fast), builds(log)) == (((3, 0), 1) if is_repeated else ((0, 3), 0))


def test_a_lora_that_widens_a_layer_is_named_on_both_routes(backend, log):
    """As Flux's Canny and Depth LoRAs do."""
    model = load("flux")
    network, generator = model.model.diffusion_model, torch.Generator().manual_seed(0)
    rows, columns = network.img_in.weight.shape
    (norm,) = network.single_blocks[0].norm.key_norm.state_dict().values()
    lora = {
        "img_in.lora_A.weight": 0.1 * torch.randn(4, 2 * columns, generator=generator),
        "img_in.lora_B.weight": torch.randn(rows, 4, generator=generator),
        "single_blocks.0.norm.key_norm.scale": norm.detach().cpu().clone(),
    }
    name, image = lora_file(lora), torch.randn(1, 16, SIDE // 8, SIDE // 8, generator=generator)
    prompts = {key: prompt(model, seed, concat_latent_image=image) for key, seed in (("positive", 1), ("negative", 2))}
    reason = f"changes the shape of 'img_in.weight' from [{rows}, {columns}] to [{rows}, {2 * columns}]"
    fast = with_lora(accelerate(model, backend), name)
    assert_same_picture(fast, with_lora(model, name), **prompts)
    assert calls(fast) == (0, 3) and log.text.count(reason) == 1
    with pytest.raises(UnsupportedError, match=re.escape(reason)):
        sample(with_lora(engine("flux", backend), name), **prompts)


def test_a_pack_may_copy_the_samplers_options_whole(backend):
    def with_a_pass_of_its_own(model):
        def after_cfg(args):
            options = copy.deepcopy(args["model_options"])
            return comfy.samplers.calc_cond_batch(args["model"], [args["cond"]], args["input"], args["sigma"], options)[
                0
            ]

        model = model.clone()
        model.set_model_sampler_post_cfg_function(after_cfg)
        return model

    model = load("sd15")
    fast = with_a_pass_of_its_own(accelerate(model, backend))
    assert_same_picture(fast, with_a_pass_of_its_own(model))
    assert calls(fast) == (6, 0)


def test_an_earlier_wrapper_that_names_its_arguments_goes_to_pytorch(backend, log):
    def by_name(executor, x, t, c_concat, c_crossattn, control, transformer_options, **others):
        return executor(x=x, t=t, c_crossattn=c_crossattn, transformer_options=transformer_options, **others)

    model = load("sd15").clone()
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "mine", by_name)
    fast = accelerate(model, backend)
    assert_same_picture(fast, model)
    assert calls(fast) == (0, 3) and "wrapper 'mine'" in log.text


def test_an_earlier_torch_compile_node_is_named(comfyui):
    compiled = run_node("TorchCompileModel", model=load("sd15"), backend="inductor")
    with pytest.raises(UnsupportedError, match=r"does not contain the 'apply_model' wrapper 'torch\.compile'"):
        sample(accelerate(compiled, "onnxruntime", on_unsupported="error"))


def test_paged_weights_are_pinned_in_few_spans_that_take_no_other_page():
    one, other, page = object(), object(), 32 * 2**20
    allocations = [(one, 4096, 100), (other, 0, 10), (one, 0, 4000), (one, page, page), (one, 3 * page, 1)]
    assert set(joined(allocations)) == {(one, 0, 2 * page), (one, 3 * page, 1), (other, 0, 10)}
