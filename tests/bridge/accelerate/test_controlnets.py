"""A ControlNet that is sampled with an accelerated model runs on engines too."""

import comfy.model_patcher
import comfy.ops
import pytest
import torch
from comfy.controlnet import ControlLora
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy_extras.nodes_model_patch import QwenImageDiffsynthControlnet

from comfyui_tensorrt_anvil.arch.units import blocks_of, work_of
from comfyui_tensorrt_anvil.bridge.accelerate.report import ON_ENGINES
from comfyui_tensorrt_anvil.bridge.accelerate.unit import Unit

from support import (
    SIDE,
    accelerate,
    assert_differs,
    assert_same_picture,
    load,
    node_outputs,
    reasons,
    sample,
    share,
    slow,
)
from support.controls import (
    controlled,
    controlnet_for,
    randomized,
    sd35_controlnet_for,
    t2i_adapter_for,
    union_controlnet_for,
)
from support.vaes import load_vae, pictures


def work_on_engines(fast):
    return fast.get_attachment("anvil").report.counts[ON_ENGINES]


@pytest.mark.parametrize("kind", ["sd15", "flux", slow("sdxl"), slow("sd3")])
def test_its_blocks_run_on_engines_for_that_sampler_only(kind, backend):
    model = load(kind)
    control = sd35_controlnet_for(model, True) if kind == "sd3" else controlnet_for(model)
    fast, settings = accelerate(model, backend, on_unsupported="error"), {"steps": 1, "cfg": 1.0}
    without = sample(fast, **settings)
    alone = work_on_engines(fast)
    assert_differs(assert_same_picture(fast, model, **settings, **controlled(model, control)), without)
    assert share(fast) == 1 and work_on_engines(fast) - alone == sum(map(work_of, blocks_of(control.control_model))) > 0
    assert not any("forward" in vars(each) for each in control.control_model.modules())


@pytest.mark.full
def test_one_that_is_a_model_patch_does_too(backend):
    model, settings = load("z_image"), {"steps": 1, "cfg": 1.0}
    dtype = model.model.get_dtype_inference()
    network = ZImage_Control(256, 2, 2, n_control_layers=2, dtype=dtype, operations=comfy.ops.manual_cast)
    patch = comfy.model_patcher.ModelPatcher(randomized(network), model.load_device, model.offload_device)
    with torch.inference_mode():
        (patched,) = QwenImageDiffsynthControlnet().diffsynth_controlnet(
            model, patch, load_vae("flux"), pictures(1, SIDE, SIDE)
        )
    fast, controlled_fast = (accelerate(each, backend, on_unsupported="error") for each in (model, patched))
    assert_differs(assert_same_picture(controlled_fast, patched, **settings), sample(fast, **settings))
    assert share(controlled_fast) == 1
    assert work_on_engines(controlled_fast) - work_on_engines(fast) > work_of(network.control_noise_refiner)


def test_a_control_lora_keeps_its_matrices_also_after_an_ordinary_controlnet(backend):
    model, generator = load("sd15"), torch.Generator().manual_seed(1)
    ordinary, shared = controlnet_for(model), model.model.diffusion_model.state_dict()
    own = {name: each.detach() for name, each in ordinary.control_model.state_dict().items() if name not in shared}
    matrices = {}
    for name, each in ordinary.control_model.state_dict().items():
        if name in shared and each.ndim == 2 and "transformer_blocks" in name:
            matrices[name.replace("weight", "up")] = torch.randn(len(each), 4, generator=generator)
            matrices[name.replace("weight", "down")] = torch.randn(4, each.shape[1], generator=generator) / 32
    fast = accelerate(model, backend, on_unsupported="error")
    sample(fast, steps=1, **controlled(model, ordinary))
    actual = assert_same_picture(fast, model, steps=1, **controlled(model, ControlLora(own | matrices)))
    assert_differs(actual, sample(model, steps=1, **controlled(model, ControlLora(own))))


@pytest.mark.full
def test_a_chain_with_a_late_one_and_a_t2i_adapter(backend):
    model = load("sd15")
    first, late, adapter = controlnet_for(model), controlnet_for(model), t2i_adapter_for(model)
    settings, fast = controlled(model, first), accelerate(model, backend, on_unsupported="error")
    before, work = assert_same_picture(fast, model, **settings), work_on_engines(fast)
    for control, start in ((late, 0.5), (adapter, 0.0)):
        given = {"image": pictures(1, SIDE, SIDE), "strength": 2.0, "start_percent": start, "end_percent": 1.0}
        outputs = node_outputs("ControlNetApplyAdvanced", **settings, control_net=control, **given)
        settings = dict(zip(settings, outputs, strict=True))
    assert_differs(assert_same_picture(fast, model, **settings), before)
    assert share(fast) == 1 and work_on_engines(fast) > work


@pytest.mark.full
def test_a_union_controlnet(backend):
    model = load("sd15")
    control = union_controlnet_for(model)
    fast, made = accelerate(model, backend, on_unsupported="error"), []
    for kind in (1, 4):
        control.set_extra_arg("control_type", [kind])
        made.append(assert_same_picture(fast, model, steps=4, **controlled(model, control)))
    assert not torch.equal(*made) and share(fast) > 0.9


@pytest.mark.full
@pytest.mark.parametrize("model_is_on_engines", [True, False])
def test_nan_from_its_engines_never_reaches_the_picture(backend, monkeypatch, model_is_on_engines):
    model = load("sd15")
    control, call = controlnet_for(model), Unit.__call__
    last = list(blocks_of(control.control_model))[-1]

    def overflowing(unit, *given):
        if not (model_is_on_engines or unit.module in set(control.control_model.modules())):
            return given[0](*given[1], **given[2])
        return call(unit, *given) * (torch.nan if unit.module is last and not unit._run.has_overflowed else 1)

    monkeypatch.setattr(Unit, "__call__", overflowing)
    fast = accelerate(model, backend)
    assert_same_picture(fast, model, steps=2, **controlled(model, control))
    assert "NaN" in reasons(fast)
