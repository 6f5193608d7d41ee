"""A UNet's largest convolutions as products. Narrow models have none, so the limits are lowered."""

import re

import onnx
import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_lora, weight_shapes
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export import filter_products
from comfyui_tensorrt_anvil.export.filter_products import usual_share, with_filter_products
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.runtime.engine import ShapeRange
from comfyui_tensorrt_anvil.runtime.ort_backend import OnnxRuntimeBackend

from support import accelerate, assert_differs, assert_same_picture, engine, load, sample, unique
from support.adapters import lora_file, with_lora
from support.graphs import spec_for

RESAMPLING_FILTERS = (".op.weight", ".conv.weight")


@pytest.fixture(autouse=True)
def rewritten(comfyui, monkeypatch):
    """The parts of each convolution that became a product."""
    write, parts = filter_products._Writer.write, []
    monkeypatch.setattr(OnnxRuntimeBackend, "tokens_first_in", (torch.float32,))
    monkeypatch.setattr(filter_products, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(filter_products, "_USUAL_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr(filter_products, "_FILTERS_A_PIXEL", 2)
    monkeypatch.setattr(filter_products._Writer, "write", lambda *given: parts.append(given[-1]) or write(*given))
    return parts


def traced(dtype, **settings):
    spec = spec_for(load("sd15"), dtype, min_batch_size=1, **settings)
    return spec, obtain_graph(spec, 23, folders.cache(), lambda fraction: None).onnx


def test_input_filters_give_the_same_picture_from_one_pixel_on(backend, empty_cache, rewritten, log):
    model = load("sd15")
    fast = accelerate(model, backend, on_unsupported="error")
    assert_same_picture(fast, model)
    assert_same_picture(fast, model, width=64, height=64, cfg=1.0)
    assert_same_picture(fast, model, width=104, height=136, batch=3)
    assert set(rewritten) == {1, 4} and "the engine failed" not in log.text


@pytest.mark.parametrize("kind", ["sd15", "sdxl"], ids=["whole", "even"])
def test_constant_filters_go_only_in_parts_and_take_a_lora(backend, rewritten, log, request, kind):
    if kind == "sdxl":
        request.getfixturevalue("in_three_pieces")
    model, shapes = load(kind), weight_shapes(kind)
    fast = engine(kind, backend, filename_prefix=unique("products"), min_width=64, min_height=64)
    assert ("program" in fast.engine.bundle.section("plan")) == (kind == "sdxl")
    lowest = [name for name, shape in shapes.items() if shape[2:] == (3, 3) and name.startswith("middle_block")]
    base, strided = assert_same_picture(fast, model), [name for name in shapes if name.endswith(".op.weight")]
    for names in (lowest, strided):
        lora = lora_file(random_lora(shapes, names, rank=4, seed=1))
        assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora)), base)
    assert torch.equal(sample(fast), base)
    assert set(rewritten) == {4} and "the engine failed" not in log.text


def test_even_pieces_are_judged_at_the_usual_size_and_their_twins_at_their_own(
    in_three_pieces, empty_cache, monkeypatch, log
):
    build, spreads = OnnxRuntimeBackend.build, []

    def counting(own, graph, *rest):
        spreads.append(sum(node.output[0].endswith("/spread") for node in onnx.load_from_string(graph).graph.node))
        return build(own, graph, *rest)

    monkeypatch.setattr(OnnxRuntimeBackend, "favours_fixed_shapes", True)
    monkeypatch.setattr(OnnxRuntimeBackend, "build", counting)
    model = load("sdxl")
    fast = accelerate(model, "onnxruntime", on_unsupported="error")
    assert_same_picture(fast, model, width=256, height=256)
    assert_same_picture(fast, model, width=104, height=136, batch=3)
    assert list(map(bool, spreads)) == [True] * 3 + [False] * 3 and "the engine failed" not in log.text


@pytest.mark.parametrize(("shapes", "copied"), [("any", 0), ("exact", 1)])
def test_a_whole_unet_for_a_range_of_sizes_goes_down_to_half_a_filter_a_pixel(
    shapes, copied, empty_cache, monkeypatch, log
):
    """At this size the lower level has two filters to a pixel, the downsampling one, and the upsampling a half."""
    build, left = OnnxRuntimeBackend.build, []

    def noting(own, graph, *rest):
        left.extend(node.input[1] for node in onnx.load_from_string(graph).graph.node if node.op_type == "Conv")
        return build(own, graph, *rest)

    monkeypatch.setattr(filter_products, "_USUAL_PIXELS", 2 * 128 * 128)
    monkeypatch.setattr(OnnxRuntimeBackend, "build", noting)
    model = load("sd15")
    fast = accelerate(model, "onnxruntime", on_unsupported="error", shapes=shapes)
    assert_same_picture(fast, model, width=128, height=128)
    (down,), (up,) = ([name for name in weight_shapes("sd15") if name.endswith(end)] for end in RESAMPLING_FILTERS)
    assert (left.count(down), left.count(up)) == (0, copied) and "the engine failed" not in log.text


@pytest.mark.gpu
def test_bf16_passes_the_check(rewritten, log):
    engine("sd15", "tensorrt_rtx", precision="bf16", filename_prefix=unique("products"))
    assert rewritten and "the engine failed" not in log.text


def test_a_range_is_judged_at_the_usual_size_and_one_size_at_its_own():
    def share(side, **settings):
        return usual_share(spec_for(load("sd15"), torch.float16, width=side, height=side, **settings))

    ranged = {"min_width": 64, "min_height": 64, "max_width": 512, "max_height": 512}
    assert [share(64, **ranged), share(256, **ranged), share(256)] == [1, 1 / 16, 1]


@pytest.mark.parametrize("target", ["SM89"])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.full)])
def test_tensorrt_rtx_no_longer_copies_those_filters_and_never_copies_ahead(builder_log, rewritten, dtype):
    spec, graph = traced(dtype)
    shapes = {name: ShapeRange(*[ends.opt] * 3) for name, ends in spec.shape_ranges().items()}
    filters = [each.name for each in onnx.load_from_string(graph).graph.input if each.name in spec.weights]
    windows = [name for name in filters if spec.weights[name].shape[2:] == (3, 3)]

    def copied(log):
        kernels = "\n".join(re.findall(r"Name: __myl_.*", log))
        return sum(f"Name: {name}," in kernels for name in windows)

    before, after = (builder_log((each, shapes)) for each in (graph, with_filter_products(graph, shapes, (), 1)))
    assert copied(before) == len(windows) and copied(after) == len(windows) - len(rewritten) < len(windows)
    assert set(re.findall(r"StreamId: (\d+)", before)) == {"0"}
