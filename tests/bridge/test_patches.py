"""No patch is lost: Accelerate follows it, and Load follows it or stops with its name."""

import functools
import math

import comfy.conds
import comfy.ldm.modules.attention
import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import (
    RANGED,
    SIDE,
    accelerate,
    assert_differs,
    assert_same_picture,
    engine,
    export,
    load,
    prompt,
    reasons,
    run_node,
    sample,
    share,
    slow_except,
)
from support.adapters import kohya, lora_file

FEED_FORWARD = "input_blocks.1.1.transformer_blocks.0.ff"


def changed(change):
    def patch(model):
        model = model.clone()
        change(model)
        return model, {}

    return patch


def by_node(node_id, **settings):
    return lambda model: (run_node(node_id, model=model, **settings), {})


def image_prompt(q, k, v, options):
    """Replaces cross-attention, as IPAdapter does."""
    return q * 3


def doubled(executor, *args, **kwargs):
    return executor(*args, **kwargs) * 1.5


def hooked_lora(model):
    hooks = run_node("CreateHookLoraModelOnly", lora_name=lora_file(kohya("sd15")), strength_model=1.0)
    return model, {"positive": prompt(model, 1, hooks=hooks)}


def bypass_lora(model):
    name = lora_file(kohya("sd15"))
    return run_node("LoraLoaderBypassModelOnly", model=model, lora_name=name, strength_model=1.0), {}


def circular_padding(model):
    model.model.diffusion_model.out[2].padding_mode = "circular"
    return model, {}


def hook_from_the_second_step(model):
    def wrapper(apply_model, args):
        layer = model_network.out
        handle = (
            layer.register_forward_hook(lambda module, inputs, output: -output) if args["timestep"][0] < 10 else None
        )
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            if handle is not None:
                handle.remove()

    model, model_network = model.clone(), model.model.diffusion_model
    model.set_model_unet_function_wrapper(wrapper)
    return model, {}


def during_calls(change, below_timestep=math.inf):
    def patch(model):
        def wrapper(apply_model, args):
            with pytest.MonkeyPatch.context() as undone:
                if args["timestep"][0] < below_timestep:
                    change(undone, network)
                return apply_model(args["input"], args["timestep"], **args["c"])

        model, network = model.clone(), model.model.diffusion_model
        model.set_model_unet_function_wrapper(wrapper)
        return model, {}

    return patch


def from_the_second_step(change):
    return during_calls(change, below_timestep=10)


def huge_eps(patch, network):
    patch.setattr(network.out[0], "eps", 9000.0)


def hook_in_a_block(patch, network):
    patch.setitem(network.get_submodule(FEED_FORWARD)._forward_hooks, -1, lambda module, inputs, output: -9 * output)


def negated_forward(patch, network):
    patch.setitem(vars(network), "forward", lambda *inputs, **named: -type(network).forward(network, *inputs, **named))


def negated_class(patch, network):
    class Negated(type(network.out[2])):
        def forward(self, features):
            return -super().forward(features)

    patch.setattr(network.out[2], "__class__", Negated)


def hidden_layer(patch, network):
    patch.setitem(vars(network), "out", lambda features: -network._modules["out"](features))


def wrap_the_layers_that_take_it(model):
    for name, layer in model.model.named_modules():
        if hasattr(layer, "weight_function") and name.endswith(".out.2"):
            model.add_weight_wrapper(f"{name}.weight", torch.neg)


DEEP_SHRINK = {
    "block_number": 1, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": 1.0, "downscale_after_skip": True,
    "downscale_method": "bicubic", "upscale_method": "bicubic",
}  # fmt: skip
# The patch and what Load's message must name.
NOT_CONTAINED = {
    "attention": (
        changed(lambda m: m.set_model_attn2_replace(image_prompt, "input", 1)), "'attn2' from image_prompt"
    ),
    "pag": (by_node("PerturbedAttentionGuidance", scale=3.0), "'attn1' from PerturbedAttentionGuidance"),
    "freeu": (by_node("FreeU", b1=1.6, b2=1.9, s1=0.2, s2=0.1), "'output_block_patch' from FreeU"),
    "deep shrink": (by_node("PatchModelAddDownscale", **DEEP_SHRINK), "from PatchModelAddDownscale"),
    "wrapper": (
        changed(lambda m: m.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "mine", doubled)), "wrapper 'mine'"
    ),
    "object patch": (
        changed(lambda m: m.add_object_patch("diffusion_model.out.1", torch.nn.Tanh())), "model.out.1'"
    ),
    "hook": (hooked_lora, "weight hook"),
    "bypass": (bypass_lora, "injection 'bypass_lora'"),
    "module setting": (circular_padding, "padding_mode = 'circular' of 'out.2'"),
    "late setting": (from_the_second_step(huge_eps), "eps = 9000.0 of 'out.0'"),
    "forward hook": (hook_from_the_second_step, "forward hook on 'out'"),
    "hook in a block": (from_the_second_step(hook_in_a_block), f"forward hook on '{FEED_FORWARD}'"),
    "late method": (from_the_second_step(negated_forward), "method 'forward' of the network"),
    "late class": (from_the_second_step(negated_class), "Negated of 'out.2'"),
    "weight wrapper": (changed(wrap_the_layers_that_take_it), "weight wrapper on 'diffusion_model.out.2"),
    "hidden layer": (during_calls(hidden_layer), "attribute that hides 'out' of the network"),
}  # fmt: skip
IN_AN_ATTENTION = ("attention", "pag")
QUICK = (*IN_AN_ATTENTION, "freeu", "object patch", "hook", "bypass", "hook in a block", "late method", "late class")
BETWEEN_A_BLOCKS_PARTS = ("hook in a block",)  # the block's own forward runs, and each of its parts on engines


@functools.cache
def unpatched(**settings):
    return sample(load("sd15"), **settings)


@pytest.mark.parametrize("case", slow_except(NOT_CONTAINED, *QUICK))
def test_accelerate_runs_only_what_is_patched_in_pytorch_and_says_so_once(case, backend, log):
    model, settings = NOT_CONTAINED[case][0](load("sd15"))
    fast = accelerate(model, backend, on_unsupported="error")
    assert_differs(assert_same_picture(fast, model, **settings), unpatched())
    notices = [record.message for record in log.records if "runs in PyTorch" in record.message]
    assert 0 < share(fast) < 1 if case in IN_AN_ATTENTION else share(fast) == 1
    assert bool(reasons(fast)) == bool(notices) == (case in IN_AN_ATTENTION + BETWEEN_A_BLOCKS_PARTS)
    assert len(set(notices)) == len(notices)


@pytest.mark.parametrize("case", NOT_CONTAINED)
def test_load_stops_and_names_the_patch_and_the_next_prompt_works(case, backend):
    patch, name = NOT_CONTAINED[case]
    fast = engine("sd15", backend)
    sample(fast, steps=1, cfg=1.0)
    patched, settings = patch(fast)
    with pytest.raises(UnsupportedError, match=name):
        sample(patched, **settings)
    comfy.model_management.unload_all_models()
    assert fast.loaded_size() == 0
    fast.model.diffusion_model.out[2].padding_mode = "zeros"
    assert_same_picture(fast, load("sd15"), steps=1, cfg=1.0)


def test_a_bypass_lora_that_has_been_removed_costs_neither_route_anything(comfyui):
    model = load("sd15")
    sample(bypass_lora(model)[0])
    fast = accelerate(model, "onnxruntime")
    assert_same_picture(fast, model)
    assert share(fast) == 1
    assert_same_picture(run_node("AnvilLoad", engine_name=export(model, "onnxruntime")), model)


@pytest.mark.parametrize("name", ["FeedForward", "Conv2d"])
def test_a_class_that_another_pack_has_rewritten_is_noticed(comfyui, monkeypatch, name):
    model, loaded = load("sd15"), engine("sd15", "onnxruntime")
    cls = getattr(comfy.ldm.modules.attention if name == "FeedForward" else comfy.ops.disable_weight_init, name)
    fast, forward = accelerate(model, "onnxruntime"), cls.forward
    plain = sample(fast)
    monkeypatch.setattr(cls, "forward", lambda self, x: forward(self, x) * -1.3)
    assert_differs(assert_same_picture(fast, model), plain)
    assert share(fast) > 0
    for attempt in (lambda: sample(loaded), lambda: export(model, "onnxruntime")):
        with pytest.raises(UnsupportedError, match=rf"{name}\.forward as rewritten by test_patches"):
            attempt()


def future_option(model):
    model.model_options["transformer_options"]["future_feature"] = 1
    return model, {}


def future_input(model):
    return model, {"positive": prompt(model, 1, model_conds={"future_feature": comfy.conds.CONDConstant(1)})}


@pytest.mark.parametrize("patch", [future_option, future_input])
def test_a_feature_that_nobody_has_seen_stops_load_and_costs_accelerate_nothing(patch, backend):
    loaded, settings = patch(engine("sd15", backend).clone())
    with pytest.raises(UnsupportedError, match="'future_feature'"):
        sample(loaded, **settings)
    model, settings = patch(load("sd15").clone())
    fast = accelerate(model, backend, on_unsupported="error")
    assert_same_picture(fast, model, **settings)
    assert share(fast) == 1


def test_a_flux_attention_mask_is_not_dropped(backend):
    model = load("flux")
    mask = torch.zeros(1, 77 + 64, 77 + 64)
    mask[:, 77:, :77] = -1e4
    positive = prompt(model, 1, attention_mask=mask, attention_mask_img_shape=(8, 8))
    with pytest.raises(UnsupportedError, match="the input 'attention_mask'"):
        sample(engine("flux", backend), positive=positive)
    fast = accelerate(model, backend, on_unsupported="error")
    assert_differs(assert_same_picture(fast, model, positive=positive), sample(model))
    assert share(fast) == 1


def area(model):
    patch = run_node("ConditioningSetArea", conditioning=prompt(model, 3), width=72, height=64, x=8, y=16, strength=9.0)
    return model, {"positive": prompt(model, 1) + patch}


def masks(model):
    mask = torch.zeros(1, SIDE, SIDE)
    mask[:, : SIDE // 2] = 1
    masked = run_node(
        "ConditioningSetMask", conditioning=prompt(model, 3), mask=mask, set_cond_area="default", strength=3.0
    )
    latent = run_node("SetLatentNoiseMask", samples={"samples": torch.ones(1, 4, SIDE // 8, SIDE // 8)}, mask=mask.mT)
    return model, {"positive": prompt(model, 1) + masked, "latent": latent}


def easy_cache(model):
    return run_node("EasyCache", model=model, reuse_threshold=1e3, start_percent=0, end_percent=1, verbose=False), {}


OUTSIDE = {
    "cfg": changed(lambda m: m.set_model_sampler_cfg_function(lambda args: args["uncond"] * 2 - args["cond"])),
    "model sampling": by_node("ModelSamplingDiscrete", sampling="v_prediction", zsnr=True),
    "area": area,
    "masks": masks,
    "easycache": easy_cache,
}


@pytest.mark.parametrize("case", slow_except(OUTSIDE, "area", "easycache"))
def test_what_acts_outside_the_network_stays_on_the_engine(case, backend):
    model, settings = OUTSIDE[case](load("sd15"))
    accelerated = accelerate(model, backend, on_unsupported="error")
    for fast in (accelerated, OUTSIDE[case](engine("sd15", backend, **RANGED))[0]):
        picture = assert_same_picture(fast, model, steps=5, **settings)
    assert_differs(picture, unpatched(steps=5))
    assert share(accelerated) == 1
