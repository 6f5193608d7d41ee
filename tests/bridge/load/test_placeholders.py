"""Behind AnvilLoad, nodes find the layers that they would in PyTorch, and no use of a weight goes wrong silently."""

import copy
import operator

import comfy.model_management
import comfy.ops
import comfy.utils
import pytest
import torch

from comfyui_tensorrt_anvil.bridge.guards import ModuleWatch
from comfyui_tensorrt_anvil.bridge.load.placeholders import Placeholder
from comfyui_tensorrt_anvil.runtime.errors import UnsupportedError

from support import assert_differs, assert_same_picture, engine, load, sample
from support.adapters import kohya, lora_file, with_lora
from support.table import BY_ID

WRITES = {
    "method": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.copy_(torch.ones(4)),
    "new data": lambda weight: setattr(weight, "data", weight * 2),
    "detached": lambda weight: weight.detach().zero_(),
    "item": lambda weight: operator.setitem(weight, 0, 1),
    "view": lambda weight: weight.view(2, 2).T[0].add_(1),
    "chunk": lambda weight: weight.chunk(2)[1].neg_(),
    "out": lambda weight: torch.neg(weight, out=weight),
    "inplace": lambda weight: torch.nn.functional.relu(weight, inplace=True),
    "init": torch.nn.init.uniform_,
    "storage": lambda weight: weight.set_(torch.ones_like(weight)),
    "operator": lambda weight: torch.ops.aten.add_.Scalar(weight, 5),
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused_by_name(write):
    weight = torch.nn.Parameter(Placeholder.of("out.bias", torch.empty(4, device="meta")), requires_grad=False)
    with torch.inference_mode(), pytest.raises(UnsupportedError, match=r"writes directly to the weight 'out\.bias'"):
        WRITES[write](weight)


@pytest.mark.parametrize(
    "name",
    ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "ior", "iand", "ixor", "ilshift", "irshift"],
)
def test_an_augmented_assignment_is_refused(name):
    with pytest.raises(UnsupportedError, match="writes directly"):
        getattr(operator, name)(Placeholder.of("ids", torch.ones(2, dtype=torch.int64)), 2)


def test_a_placeholder_can_be_read_and_a_copy_of_it_written_to():
    weight = Placeholder.of("table", torch.tensor([1.0, 2.0]))
    assert weight.clone().mul_(2).add_(weight).tolist() == [3.0, 6.0]
    assert weight.max(0).values == 2 and weight.shape.numel() == 2
    assert copy.deepcopy(weight).neg_().tolist() == [-1.0, -2.0]
    assert weight.to_sparse().values().tolist() == [1.0, 2.0]


READS = {
    "matmul": lambda weight: torch.nn.functional.linear(torch.ones(2, 4), weight),
    "by name": lambda weight: torch.nn.functional.linear(torch.ones(2, 4), weight=weight.T),
    "cast": lambda weight: torch.nn.functional.linear(torch.ones(2, 4).half(), weight.half()),
    "scaled": lambda weight: torch.ones(2, 4) @ (weight * 2),
    "copy": lambda weight: torch.empty(4, 4).copy_(weight),
    "move": lambda weight: weight.to("cpu"),
    "number": lambda weight: weight[0, 0].item(),
    "array": lambda weight: weight.numpy(),
}


@pytest.mark.parametrize("read", READS)
def test_values_that_only_the_engine_has_are_refused_by_name(read):
    with pytest.raises(UnsupportedError, match=r"computes with the weight 'out\.weight', whose values only"):
        READS[read](Placeholder.of("out.weight", torch.empty(4, 4, device="meta")))


def test_the_shape_of_a_weight_without_values_can_be_used():
    assert torch.ones(4).view_as(Placeholder.of("out.weight", torch.empty(2, 2, device="meta"))).sum(0).tolist() == [
        2,
        2,
    ]


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_comfyuis_and_pytorchs_own_writes_stop_and_leave_the_model_usable(comfyui):
    fast = engine("sd15", "onnxruntime")
    network, refusal = fast.model.diffusion_model, r"writes directly to the weight 'out\.2\.bias'"
    for _ in ("before it is loaded", "and after"):
        with pytest.raises(UnsupportedError, match=refusal):
            comfy.utils.copy_to_param(network, "out.2.bias", torch.ones(4))
        with pytest.raises(RuntimeError, match=refusal):
            network.load_state_dict({"out.2.bias": torch.ones(4)}, strict=False)
        network.requires_grad_(False).to(network.dtype)  # which write nothing
        assert_same_picture(fast, load("sd15"))


@pytest.mark.full
def test_a_write_to_a_weight_that_runs_outside_the_engine_is_refused_as_unloading_would_undo_it(backend):
    case = BY_ID["anima"]
    fast, inputs = engine("anima", backend, **case.export), case.inputs(load("anima"))
    plain = sample(fast, **inputs)
    weight = fast.model.diffusion_model.llm_adapter.out_proj.weight
    assert weight.device == fast.load_device
    with torch.inference_mode(), pytest.raises(UnsupportedError, match=r"to the weight 'llm_adapter\.out_proj"):
        weight.neg_()
    assert torch.equal(sample(fast, **inputs), plain)


def test_a_weight_that_is_put_back_in_a_new_parameter_is_accepted(comfyui):
    fast = engine("sd15", "onnxruntime")
    own = comfy.utils.set_attr_param(fast.model.diffusion_model, "out.2.bias", torch.ones(4))
    with pytest.raises(UnsupportedError, match=r"the change to 'out\.2\.bias'"):
        sample(fast)
    comfy.utils.set_attr_param(fast.model.diffusion_model, "out.2.bias", own)
    assert_same_picture(fast, load("sd15"))


def test_a_node_that_picks_layers_by_comfyuis_classes_reaches_the_engine(backend):
    def patched(model):
        model = model.clone()
        for name, layer in model.model.named_modules():
            if isinstance(layer, comfy.ops.disable_weight_init.Conv2d) and name.endswith(".out.2"):
                model.add_patches({f"{name}.bias": (torch.ones(layer.bias.shape),)})
        return model

    model = load("sd15")
    assert_differs(assert_same_picture(patched(engine("sd15", backend)), patched(model)), sample(model))


def test_a_function_appended_to_one_layer_stops_that_model_and_reaches_no_other(comfyui):
    fast = engine("sd15", "onnxruntime")
    fast.model.diffusion_model.out[2].weight_function.append(torch.neg)
    assert not comfy.ops.CastWeightBiasOp.weight_function
    with pytest.raises(UnsupportedError, match=r"the weight_function of 'out\.2'"):
        sample(fast)


def test_ordinary_use_needs_one_full_comparison_for_each_sampler(backend, monkeypatch):
    fast, compare, comparisons = engine("sd15", backend), ModuleWatch.changes, []
    monkeypatch.setattr(ModuleWatch, "changes", lambda *given: comparisons.append(1) or compare(*given))
    for model in (fast, with_lora(fast, lora_file(kohya("sd15"))), fast.clone()):
        sample(model)
    comfy.model_management.unload_all_models()
    sample(fast)
    assert len(comparisons) == 4
