"""Accelerate under ComfyUI's patching nodes, and under small patches that hook in as popular node packs do."""

import functools
import gc
import pkgutil
import types
import weakref

import comfy.ldm.modules.attention as attention
import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_nag import NAGuidance

from support import (
    accelerate,
    assert_differs,
    assert_matches,
    assert_same_picture,
    load,
    reasons,
    run_node,
    sample,
    share,
    slow,
)
from support.controls import controlled, controlnet_for
from support.networks import on_engines
from support.table import BY_ID

pytestmark = pytest.mark.usefixtures("comfyui")


def inputs_for(kind, model):
    return BY_ID[kind].inputs(model) if kind == "wan" else {}


@functools.cache
def unpatched(kind):
    model = load(kind)
    return sample(model, **inputs_for(kind, model))


def run_patched(kind, patch, backend):
    """The accelerated model, after it has given PyTorch's picture, which the patch has changed."""
    model, fast = load(kind), accelerate(load(kind), backend, on_unsupported="error")
    # Some patches keep a state or change the modules, so each model has its own.
    expected = sample(model := patch(model) or model, **inputs_for(kind, model))
    assert_matches(sample(fast := patch(fast) or fast, **inputs_for(kind, model)), expected, model)
    assert_differs(expected, unpatched(kind))
    return fast


def wrap_network(model, wrapper):
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", wrapper)


def replaced_blocks(model):
    def around(args, extra):
        result = extra["original_block"]({**args, "img": args["img"].flip(1)})
        return {**result, "img": result["img"] * 2}

    model.set_model_patch_replace(around, "dit", "double_block", 0)
    model.set_model_patch_replace(lambda args, extra: args, "dit", "double_block", 1)


def skip_layer_guidance(model):
    settings = {"scale": 9.0, "start_percent": 0.0, "end_percent": 1.0}
    return run_node("SkipLayerGuidanceDiT", model=model, double_layers="0", single_layers="1", **settings)


def first_block_cache(model):
    """For each call, one module takes the place of the list of blocks. It reuses what the later ones added."""

    class Cached(torch.nn.Module):
        def forward(self, x, *args, **kwargs):
            first, *later = self.blocks
            x = result = first(x, *args, **kwargs)
            if not residuals:
                for block in later:
                    result = block(result, *args, **kwargs)
                residuals.append(-3 * (result - x))
            return x + residuals[0]

    def wrapper(apply_model, args):
        network.blocks = torch.nn.ModuleList([cached])
        output = apply_model(args["input"], args["timestep"], **args["c"])
        network.blocks = cached.blocks
        return output

    network, cached, residuals = model.model.diffusion_model, Cached(), []
    cached.blocks = network.blocks
    model.set_model_unet_function_wrapper(wrapper)


def own_loop(model):
    """As TeaCache, which replaces the method that calls the blocks."""
    network = model.model.diffusion_model
    loop = network.forward_orig
    model.add_object_patch("diffusion_model.forward_orig", lambda *args, **kwargs: loop(*args, **kwargs) * 2)


def hooked_block(model):
    model.model.diffusion_model.blocks[0].register_forward_hook(lambda block, inputs, output: -output)


def seamless_tiling(model):
    def wrapped_around(self, x, weight, bias):
        x = torch.nn.functional.pad(x, self._reversed_padding_repeated_twice, mode="circular")
        return torch.nn.functional.conv2d(x, weight, bias, self.stride)

    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer._conv_forward = types.MethodType(wrapped_around, layer)


@pytest.mark.parametrize(
    ("kind", "patch"),
    [
        ("flux", replaced_blocks),
        ("flux", skip_layer_guidance),
        ("flux", own_loop),
        ("wan", replaced_blocks),
        ("wan", first_block_cache),
        ("wan", hooked_block),
        ("sd15", seamless_tiling),
    ],
)
def test_what_acts_around_blocks_or_layers_costs_the_engines_nothing(kind, patch, backend):
    fast = run_patched(kind, patch, backend)
    assert share(fast) == 1 and not reasons(fast)


@pytest.mark.parametrize("kind", ["sd15", "flux"])
def test_a_controlnet_that_ends_early_costs_the_engines_nothing(kind, backend):
    model = load(kind)
    fast, settings = (
        accelerate(model, backend, on_unsupported="error"),
        controlled(model, controlnet_for(model), end=0.5),
    )
    assert_differs(assert_same_picture(fast, model, **settings), unpatched(kind))
    assert share(fast) == 1 and not reasons(fast)


@pytest.mark.parametrize("kind", [slow("sd15"), "flux"])
def test_options_that_no_block_reads_cost_no_trace_when_they_change(kind, backend, log):
    """As from RES4LYF's samplers."""

    def wrapper(apply_model, args):
        step = float(args["timestep"][0])
        unread = {"weight": step, "step": int(step * 9), "name": str(step), "guide": torch.ones(int(step * 9) + 1)}
        args["c"]["transformer_options"].update(unread, style=types.SimpleNamespace(), mask=None, tiles=[step])
        return apply_model(args["input"], args["timestep"], **args["c"])

    fast = accelerate(model := load(kind), backend, on_unsupported="error")
    fast.set_model_unet_function_wrapper(wrapper)
    sample(fast, steps=1)
    log.clear()
    assert_matches(sample(fast), unpatched(kind), model)
    assert share(fast) == 1 and "Tracing" not in log.text


def nag(model):
    return NAGuidance.execute(model, nag_scale=11.0, nag_alpha=1.0, nag_tau=5.0).result[0]


def negpip(model):
    model.set_model_attn2_patch(lambda q, k, v, options: (q, k[:, :-1:2], -9 * v[:, 1::2]))


class ImagePrompt:
    def __call__(self, q, k, v, options):
        out = attention.optimized_attention(q, k, v, options["n_heads"])
        return out + 3 * q * (options["sigmas"][0].item() > 2)


def ipadapter(model):
    for place in (("input", 1), ("middle", 1, 0)):
        model.set_model_attn2_replace(ImagePrompt(), *place)


def negated(self, *args, **kwargs):
    return -3 * type(self).forward(self, *args, **kwargs)


def attention_forward(model):
    """As KJNodes' NAG and ppm's NegPip."""
    module = model.model.diffusion_model.blocks[0].cross_attn
    model.add_object_patch("diffusion_model.blocks.0.cross_attn.forward", functools.partial(negated, module))


def forward_in_each_call(name):
    """As ComfyUI-NAG, which puts back what it found."""

    def patch(model):
        def wrapper(executor, *args, **kwargs):
            before, module.forward = module.forward, types.MethodType(negated, module)
            output = executor(*args, **kwargs)
            module.forward = before
            return output

        module = model.model.diffusion_model.get_submodule(name)
        wrap_network(model, wrapper)

    return patch


def wrapped_at_the_first_call(model):
    def wrapper(executor, *args, **kwargs):
        if not found:
            found.append(block.forward)
            block.forward = lambda *args, **kwargs: -found[0](*args, **kwargs)
        return executor(*args, **kwargs)

    block, found = model.model.diffusion_model.blocks[0], []
    wrap_network(model, wrapper)


def class_forward_in_each_call(model):
    def wrapper(executor, *args, **kwargs):
        with pytest.MonkeyPatch.context() as undone:
            undone.setattr(cls, "forward", lambda *args, **kwargs: -3 * forward(*args, **kwargs))
            return executor(*args, **kwargs)

    cls = type(model.model.diffusion_model.blocks[0])
    forward = cls.forward
    wrap_network(model, wrapper)


def block_class(model):
    """As RES4LYF's patchers."""
    block = model.model.diffusion_model.blocks[0]

    class Negated(type(block)):
        def forward(self, *args, **kwargs):
            return -super().forward(*args, **kwargs)

    block.__class__ = Negated


def chunked_feed_forward(model):
    block = model.model.diffusion_model.blocks[0]

    def forward(x, *args, **kwargs):
        return torch.cat([block.ffn(chunk) for chunk in x.chunk(8, dim=1)], dim=1)

    model.add_object_patch("diffusion_model.blocks.0.forward", forward)


@pytest.mark.parametrize(
    ("kind", "patch", "name", "least"),
    [
        ("sd15", nag, "NAGuidance", 0.9),
        slow("sd15", negpip, "negpip", 0.9),
        ("sd15", ipadapter, "ImagePrompt", 0.9),
        ("flux", nag, "NAGuidance", 0.3),
        ("wan", attention_forward, "negated", 0.8),
        ("wan", forward_in_each_call("blocks.0.cross_attn"), "negated", 0.8),
        ("wan", block_class, "block_class", 0.9),
        ("wan", chunked_feed_forward, "chunked_feed_forward", 0.6),
    ],
)
def test_a_patch_in_a_block_is_named_and_the_blocks_other_parts_stay_on_engines(kind, patch, name, least, backend):
    fast = run_patched(kind, patch, backend)
    assert least < share(fast) <= 1
    assert reasons(fast).count(f"{name} (from") == reasons(fast).count("patches it") == 1
    assert reasons(fast).endswith("remove that node and this can too.")


@pytest.mark.parametrize(
    "patch", [forward_in_each_call("blocks.0"), wrapped_at_the_first_call, class_forward_in_each_call]
)
def test_a_blocks_forward_may_be_replaced_while_the_network_runs(patch, backend):
    assert share(run_patched("wan", patch, backend)) >= 0.5


def test_a_node_that_takes_the_place_of_every_block_is_given_as_the_reason(backend):
    model = load("wan")
    for name in ("blocks.0", "blocks.1"):
        forward_in_each_call(name)(model)
    assert_same_picture(fast := accelerate(model, backend), model, **inputs_for("wan", model))
    assert share(fast) == 0 and "node" in reasons(fast)


def test_a_hook_on_all_modules_is_not_lost(backend):
    def negate(module, inputs, output):
        return -3 * output if module is model.model.diffusion_model.blocks[0].self_attn else None

    plain, fast = unpatched("wan"), accelerate(model := load("wan"), backend)
    sample(fast, **(inputs := inputs_for("wan", model)))
    with torch.nn.modules.module.register_module_forward_hook(negate):
        assert_differs(assert_same_picture(fast, model, **inputs), plain)


def test_without_the_node_all_is_back_on_engines_and_the_next_patch_has_its_own_name(backend):
    fast = accelerate(model := load("sd15"), backend, on_unsupported="error")
    for patch, name in ((lambda q, k, v, options: q, "test_without_the_node"), (ImagePrompt(), "ImagePrompt")):
        patched = fast.clone()
        patched.set_model_attn2_replace(patch, "input", 1)
        sample(patched, steps=1)
        assert name in reasons(patched)
    assert_matches(sample(fast), unpatched("sd15"), model)
    assert share(fast) == 1


@pytest.mark.parametrize(
    "paths",
    [
        ["torch.nn.functional.linear"],
        ["torch.nn.functional.scaled_dot_product_attention"],
        ["comfy.ldm.modules.attention.attention_pytorch", "comfy.ldm.flux.math.optimized_attention"],
    ],
    ids=lambda paths: paths[0].rpartition(".")[2],
)
def test_a_function_that_is_replaced_after_it_went_into_an_engine_is_not_lost(paths, backend, monkeypatch):
    def replacement(*args, **kwargs):
        return original(*args, **kwargs) * (0.7 if paths[0].endswith("linear") else -3)

    for variable in ("ANVIL_PRODUCTS", "ANVIL_ATTENTION"):
        monkeypatch.setenv(variable, "engine")
    # As with --use-pytorch-cross-attention, which is not the default on a CPU.
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", attention.attention_pytorch)
    model, original = load("flux"), pkgutil.resolve_name(paths[0])
    fast = accelerate(model, backend, on_unsupported="error")
    plain = on_engines(fast, model)
    with monkeypatch.context() as pack:
        for path in paths:
            pack.setattr(path, replacement)
        assert_differs(on_engines(fast, model), plain)
    on_engines(fast, model)


def test_a_layer_that_is_wrapped_in_one_without_a_weight_is_followed(backend):
    class WrappedLinear(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.in_features, self.out_features = base, base.in_features, base.out_features

        def forward(self, x):
            return -9 * self.base(x)

    def wrap(model):
        key = "diffusion_model.double_blocks.0.img_attn.proj"
        model.add_object_patch(key, WrappedLinear(model.get_model_object(key)))

    assert share(run_patched("flux", wrap, backend)) > 0.5


def test_a_method_that_was_patched_in_does_not_keep_the_network_alive():
    def sampled_network():
        def forward(self, *args, **kwargs):
            return type(network.double_blocks[0]).forward(self, *args, **kwargs)

        fast = accelerate(load("flux"), "onnxruntime")
        network = fast.model.diffusion_model
        method = types.MethodType(forward, network.double_blocks[0])
        fast.add_object_patch("diffusion_model.double_blocks.0.forward", method)
        sample(fast, steps=1)
        assert share(fast) > 0
        return weakref.ref(network)

    network = sampled_network()
    comfy.model_management.unload_all_models()
    gc.collect()
    gc.collect()
    assert network() is None


def by_flag(model, kernel, monkeypatch):
    """As --use-sage-attention and --use-ck-attention, which choose at import."""
    for module in ("modules.attention", "flux.math", "wan.model"):
        monkeypatch.setattr(f"comfy.ldm.{module}.optimized_attention", kernel)


def by_override(model, kernel, monkeypatch):
    """As KJNodes' Patch Sage Attention."""
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda chosen, *args, **kwargs: kernel.__wrapped__(*args, **kwargs)


def by_backend_node(model, kernel, monkeypatch):
    if not hasattr(model, "set_model_optimized_attention"):
        pytest.skip("this ComfyUI has no ModelAttentionBackend")
    # The INT8 kernel takes the tensors out of their containers itself.
    kernel.container_function = lambda q, k, v, *args, **kwargs: kernel(q.take(), k.take(), v.take(), *args, **kwargs)
    monkeypatch.setitem(attention.REGISTERED_ATTENTION_FUNCTIONS, "comfy_kitchen_int8", kernel)
    return run_node("ModelAttentionBackend", model=model, attention="comfy kitchen attention")


def in_some_blocks_and_steps(model, kernel, monkeypatch):
    """As sparse attention."""

    def override(chosen, *args, **kwargs):
        options = kwargs["transformer_options"]
        is_sparse = options["block_index"] == 1 and options["sigmas"][0] < options["sample_sigmas"][0]
        return (kernel if is_sparse else chosen)(*args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


@pytest.mark.parametrize(
    ("kind", "choose"),
    [
        ("wan", by_flag),
        ("sd15", by_override),
        ("flux", by_override),
        ("flux", by_backend_node),
        slow("flux", in_some_blocks_and_steps),
        ("wan", in_some_blocks_and_steps),
    ],
)
def test_a_chosen_attention_is_called_as_often_as_in_pytorch(kind, choose, backend, monkeypatch):
    @attention.wrap_attn
    def kernel(*args, **kwargs):
        calls.append(None)
        return -3 * attention.attention_pytorch(*args, **kwargs)

    calls, plain, model = [], unpatched(kind), load(kind)
    model, inputs = choose(model, kernel, monkeypatch) or model, inputs_for(kind, model)
    expected, in_pytorch = sample(model, **inputs), len(calls)
    fast = accelerate(model, backend, on_unsupported="error")
    if choose is by_flag:
        sample(fast, **inputs)  # its trials make calls of their own
    calls.clear()
    assert_matches(sample(fast, **inputs), expected, model)
    assert_differs(expected, plain)
    assert len(calls) == in_pytorch and share(fast) == 1
