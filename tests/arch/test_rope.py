"""RoPE tables are computed once for each size, and never serve another."""

import contextlib

import pytest
import torch

from comfyui_tensorrt_anvil.arch import architecture_of
from comfyui_tensorrt_anvil.arch.base import Draw
from comfyui_tensorrt_anvil.arch.rope import RopeTables
from comfyui_tensorrt_anvil.runtime.profile import Size

from support import accelerate, assert_matches, assert_same_picture, engine, load, prompt, sample, share

# Each pair of sides gives the same number of tokens. Z-Image's 32 text tokens are as many as its image's.
WIDE, TALL, LONGER = Size(1, 128, 64, 32), Size(1, 64, 128, 32), Size(1, 128, 64, 40)


class Reached(Exception):
    pass


class CountingRotations(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.stack  # of sines and cosines
        return function(*args, **(kwargs or {}))


def tables(model, size, kept=None, **more):
    def stop(inputs):
        raise Reached([value for name, value in inputs.items() if name.endswith("rope")])

    network = model.model.diffusion_model
    architecture = architecture_of(model.model, network)
    call = {**architecture.example(network, size, Draw(torch.device("cpu"), torch.float32)), **more}
    with kept.lent_to(call) if kept else contextlib.nullcontext(call) as call, pytest.raises(Reached) as reached:
        architecture.process(network, call, stop)
    return reached.value.args[0]


@pytest.mark.parametrize("kind", ["flux", "anima", "wan", "qwen_image", "z_image"])
def test_a_kept_table_is_the_one_that_the_call_would_compute(comfyui, kind):
    model, kept = load(kind), RopeTables()
    variations = [{}, {"transformer_options": {"rope_options": {"scale_x": 2.0}}}]
    if kind in ("flux", "qwen_image"):
        references = [torch.zeros(1, 16, *[1] * (kind != "flux"), 4, 6)]
        variations += [{"ref_latents": references, "ref_latents_method": method} for method in ("index", "offset")]
    for more in variations:
        for size in (WIDE, TALL, LONGER):
            fresh = tables(model, size, **more)
            with CountingRotations() as first:
                tables(model, size, kept, **more)
            with CountingRotations() as second:
                again = tables(model, size, kept, **more)
            assert fresh and all(map(torch.equal, fresh, again))
            assert first.count > 0 == second.count


def test_a_tensor_in_the_options_and_a_setting_in_a_dataclass_are_read_at_each_call(comfyui):
    model, kept, references = load("flux"), RopeTables(), [torch.zeros(1, 16, 4, 6)]
    for value in (1.0, 2.0):
        model.model.diffusion_model.params.ref_index_scale = value
        scaled = {"transformer_options": {"rope_options": {"shift_x": torch.tensor(value)}}}
        for more in (scaled, {"ref_latents": references, "ref_latents_method": "index"}):
            assert torch.equal(*tables(model, WIDE, kept, **more), *tables(model, WIDE, **more))


def test_each_sampler_computes_one_table_for_each_prompt_length(comfyui):
    fast, computed = engine("flux", "onnxruntime"), []
    settings = {"positive": prompt(fast, 1, 40), "negative": prompt(fast, 2, 23)}
    assert_same_picture(fast, load("flux"), **settings)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: computed.append(1) if module is fast.model.diffusion_model.pe_embedder else None
    ):
        sample(fast, **settings)
    assert len(computed) == 2


def test_a_table_from_a_changed_module_is_not_kept(comfyui):
    def wrapper(apply_model, args):
        seen.append(args)
        embedder.theta = 2 if len(seen) == 2 else theta
        try:
            return apply_model(args["input"], args["timestep"], **args["c"])
        finally:
            embedder.theta = theta

    model, seen = load("flux"), []
    embedder = model.model.diffusion_model.pe_embedder
    theta = embedder.theta
    model.set_model_unet_function_wrapper(wrapper)
    settings = {"positive": prompt(model, 1, 40), "negative": prompt(model, 2, 23)}
    expected = sample(model, **settings)
    seen.clear()
    fast = accelerate(model, "onnxruntime")
    assert_matches(sample(fast, **settings), expected, model)
    assert share(fast) == 1
