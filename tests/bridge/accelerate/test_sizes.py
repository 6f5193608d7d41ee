"""What a new prompt, size, clip length, batch or strength costs."""

import pytest

from comfyui_tensorrt_anvil.bridge.accelerate.trial import Trial

from support import SIDE, accelerate, assert_differs, load, prompt, restart, slow
from support.adapters import kohya, lora_file, with_lora
from support.networks import NETWORKS, on_engines, traces_and_builds

NOTHING = (0, 0)


def prompts(model, positive, negative):
    return {"positive": prompt(model, 1, positive), "negative": prompt(model, 2, negative)}


@pytest.mark.parametrize("kind", [slow("sd15"), "flux"])
def test_a_new_size_batch_or_prompt_needs_no_trace_or_build(kind, backend, empty_cache, log):
    model = load(kind)
    fast = accelerate(model, backend, on_unsupported="error")
    on_engines(fast, model, steps=1)
    assert all(traces_and_builds(log))
    for change in ({"width": 200, "height": 72}, {"batch": 3}, prompts(model, 154, 154), {}):
        on_engines(fast, model, steps=1, **change)
        assert traces_and_builds(log) == NOTHING, change.keys()


# The first value of each may show that a number varies.
CHANGES = {
    "tokens": (40, 57),
    "size": ((192, 160), (224, 96)),
    "frames": (25, 41),
    "batch": (2, 3),
    "strength": (0.8, 0.5),
}


@pytest.mark.parametrize(
    "name", ["h3", *map(slow, ["wan_vace", "ltx2_i2v", "ltxv_guided", "krea2_edit", "hunyuan_video15"])]
)
def test_a_value_costs_at_most_one_trace_of_each_block_and_only_at_its_first_change(name, backend, empty_cache, log):
    network = NETWORKS[name]
    if not network.available():
        pytest.skip("needs a newer ComfyUI")
    model = network.load()
    fast = accelerate(model, backend, on_unsupported="error")

    def cost(**change):
        on_engines(fast, model, steps=1, **network.inputs(model, **change))
        return traces_and_builds(log)

    at_first, _ = cost()
    takes = {"frames": network.frames > 1, "batch": network.takes_batches, "strength": network.takes_strength}
    for key, (first, second) in CHANGES.items():
        if takes.get(key, True):
            assert cost(**{key: first})[0] <= at_first, key
            assert cost(**{key: second}) == NOTHING, key
    assert at_first > 0 and cost() == NOTHING


def test_the_number_that_each_of_vaces_blocks_has_costs_no_further_trial(backend, monkeypatch):
    network = NETWORKS["wan_vace"]
    model = network.load()
    fast, checked, trials = accelerate(model, backend, on_unsupported="error"), Trial.checked, []
    monkeypatch.setattr(Trial, "checked", lambda trial, program: trials.append(trial.title) or checked(trial, program))
    for number in (1, 2, 3, 4):  # the first change may show that it varies
        model.model.diffusion_model.vace_blocks[-1].block_id = number
        on_engines(fast, model, steps=1, **network.inputs(model))
        assert number <= 2 or not trials
        trials.clear()


def test_a_loras_strength_needs_no_trace_or_build(backend, log):
    model, name = load("flux"), lora_file(kohya("flux"))
    fast = accelerate(model, backend, on_unsupported="error")
    plain = on_engines(fast, model)
    log.clear()
    for strength in (1.0, -0.7):
        assert_differs(on_engines(with_lora(fast, name, strength), with_lora(model, name, strength)), plain)
    assert traces_and_builds(log) == NOTHING


@pytest.mark.parametrize("shapes", ["any", slow("exact")])
def test_prompts_of_different_lengths_in_one_step_do_not_thrash(shapes, backend, empty_cache, log):
    model = load("flux")
    fast = accelerate(model, backend, on_unsupported="error", shapes=shapes)
    on_engines(fast, model, steps=1, **prompts(model, 41, 23))
    assert all(traces_and_builds(log))
    for lengths in ((41, 23), (37, 59)):
        on_engines(fast, model, steps=4, **prompts(model, *lengths))
        assert traces_and_builds(log) == NOTHING


def test_exact_shapes_build_once_for_each_size(backend, empty_cache, log):
    model = load("flux")
    fast = accelerate(model, backend, on_unsupported="error", shapes="exact")
    for width, is_new in ((SIDE, True), (72, True), (SIDE, False), (72, False)):
        on_engines(fast, model, width=width, steps=1)
        assert list(map(bool, traces_and_builds(log))) == [is_new, is_new]


def test_a_size_beyond_the_engines_range_runs_on_engines_and_leaves_the_usual_ones_alone(backend, empty_cache, log):
    model = load("flux")
    fast = accelerate(model, backend, on_unsupported="error")
    on_engines(fast, model, steps=1)
    log.clear()
    on_engines(fast, model, width=32, height=32, batch=40, steps=1, **prompts(model, 4, 4))
    traces, builds = traces_and_builds(log)
    assert traces == 0 < builds
    on_engines(fast, model, steps=1)
    assert traces_and_builds(log) == NOTHING


@pytest.mark.parametrize(("kind", "shapes"), [slow("sd15", "any"), ("flux", "any"), slow("flux", "exact")])
def test_nothing_is_built_again_after_a_restart(kind, shapes, backend, empty_cache, log):
    def builds(**settings):
        model = load(kind)
        on_engines(accelerate(model, backend, on_unsupported="error", shapes=shapes), model, steps=1, **settings)
        return traces_and_builds(log)[1]

    assert builds() > 0
    restart()
    assert builds(**({} if shapes == "exact" else prompts(load(kind), 154, 154))) == 0
