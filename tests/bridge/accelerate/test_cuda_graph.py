"""A UNet whose calls are replayed as one CUDA graph, which runs no Python and so must notice each change."""

import pytest
import torch
from comfy.patcher_extension import WrappersMP

from comfyui_tensorrt_anvil.bridge.accelerate import cuda_graph
from comfyui_tensorrt_anvil.bridge.accelerate.pages import joined
from comfyui_tensorrt_anvil.runtime.program.program import Program

from support import accelerate, assert_differs, load, prompt, sample
from support.adapters import kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.networks import after_step, flat, on_engines

STEPS = 8
BEFORE_THE_GRAPH = 2  # calls
CHANGED_AFTER = 4  # steps


@pytest.fixture
def replays(comfyui, monkeypatch):
    """Counts the calls that a graph has answered since it was last asked."""
    answered, holds = [], cuda_graph._State.holds

    def counted(state):
        answered.append(holds(state))  # a replay's result is used only then
        return answered[-1]

    def count():
        found = sum(answered)
        answered.clear()
        return found

    monkeypatch.setattr(cuda_graph._State, "holds", counted)
    monkeypatch.setattr(cuda_graph, "_WAITING", 0)  # or other tests on the same GPU would decide
    return count


def strict(model):
    return accelerate(model, "tensorrt_rtx", on_unsupported="error")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sd15", pytest.param("sdxl", marks=pytest.mark.full)])
def test_each_sampler_replays_with_its_own_prompt_size_and_lora(kind, replays):
    model, name = load(kind), lora_file(kohya(kind))
    fast, pictures = strict(model), []
    for strength, settings in ((0, {}), (1, {}), (-1, {}), (0, {"positive": prompt(model, 3)}), (0, {"width": 72})):
        pair = (with_lora(each, name, strength) for each in (fast, model))
        pictures.append(on_engines(*pair, steps=STEPS, **settings))
        is_new = len(pictures) == 1 or "width" in settings
        assert replays() == STEPS - BEFORE_THE_GRAPH * is_new
    for changed in pictures[1:4]:
        assert_differs(changed, pictures[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("start", "end", "steady", "controls"), [(0, 1, STEPS, STEPS), (0.33, 1, 3, 5), (0, 0.45, 4, 4)]
)
def test_a_controlnet_is_replayed_and_may_start_or_end_in_the_middle(start, end, steady, controls, replays):
    model = load("sd15")
    settings = controlled(model, controlnet_for(model), start, end)
    settings["positive"][0][1]["control"].strength = 6  # the negative has the same one
    actual = on_engines(strict(model), model, steps=STEPS, **settings)
    assert replays() == steady + controls - 2 * BEFORE_THE_GRAPH
    assert_differs(actual, flat(sample(model, steps=STEPS)))


@pytest.mark.gpu
def test_the_speed_up_of_a_replayed_sampler_is_that_of_whole_calls(replays, monkeypatch, log):
    timed, programs, own_timer, own_call = [], [], cuda_graph._nanoseconds, Program.__call__

    def timer(work, device):
        programs.clear()
        timed.append(own_timer(work, device))
        assert not programs  # neither a replay nor PyTorch runs one
        return timed[-1]

    monkeypatch.setattr(Program, "__call__", lambda *args: programs.append(None) or own_call(*args))
    monkeypatch.setattr(cuda_graph, "_nanoseconds", timer)
    fast = strict(load("sd15"))
    for _ in range(2):
        log.clear()
        sample(fast, steps=STEPS, height=80)
    replayed, in_pytorch = timed
    assert f"100% of the blocks' work ran on engines, which measured {in_pytorch / replayed:.2f}x" in log.text


@pytest.mark.gpu
def test_a_wrapper_may_pass_the_options_by_name(replays):
    def by_name(executor, x, timesteps, context, y, control, transformer_options, **others):
        return executor(x, timesteps, context, y, control, transformer_options=transformer_options, **others)

    model = load("sd15").clone()
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "mine", by_name)
    on_engines(strict(model), model, steps=STEPS)
    assert replays() == STEPS - BEFORE_THE_GRAPH


def block_patch(model):
    calls = []

    def wrapper(apply_model, args):
        calls.append(args["timestep"])
        options = args["c"]["transformer_options"]
        if len(calls) > CHANGED_AFTER:
            options = {**options, "patches": {"output_block_patch": [lambda h, skip, options: (-h, -skip)]}}
        return apply_model(args["input"], args["timestep"], **{**args["c"], "transformer_options": options})

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return model


def last_layer(change):
    return lambda model: after_step(CHANGED_AFTER, model, lambda: change(model.model.diffusion_model.out[2]))


def hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: -output)


def moved_weight(layer):
    layer.weight.data = -layer.weight.data


def weight_function(layer):
    layer.comfy_cast_weights, layer.weight_function = True, [torch.neg]


CHANGES = {"patch": block_patch, **{each.__name__: last_layer(each) for each in (hook, moved_weight, weight_function)}}


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_ends_the_replays(change, replays):
    actual = on_engines(CHANGES[change](strict(load("sd15"))), CHANGES[change](load("sd15")), steps=STEPS)
    assert replays() == CHANGED_AFTER - BEFORE_THE_GRAPH
    assert_differs(actual, flat(sample(load("sd15"), steps=STEPS)))


def test_paged_weights_are_pinned_in_few_spans_that_take_no_other_page():
    one, other, page = object(), object(), 32 * 2**20
    allocations = [(one, 4096, 100), (other, 0, 10), (one, 0, 4000), (one, page, page), (one, 3 * page, 1)]
    assert set(joined(allocations)) == {(one, 0, 2 * page), (one, 3 * page, 1), (other, 0, 10)}
