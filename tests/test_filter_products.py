"""A UNet's largest convolutions as products. Narrow models have none, so the limits are lowered."""

import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_lora, weight_shapes
from comfyui_tensorrt_anvil.export import filter_products
from comfyui_tensorrt_anvil.export.filter_products import usual_share
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend

from support import RANGED, assert_differs, assert_same_picture, engine, load, sample, unique
from support.adapters import lora_file, with_lora
from support.graphs import spec_for


@pytest.fixture(autouse=True)
def rewritten(comfyui, monkeypatch):
    """Each convolution that became a product."""
    write, written = filter_products._Writer.write, []
    monkeypatch.setattr(OnnxRuntimeBackend, "tokens_first_in", (torch.float32,))
    monkeypatch.setattr(filter_products, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(filter_products, "_USUAL_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr(filter_products, "_FILTERS_A_PIXEL", 2)
    monkeypatch.setattr(filter_products._Writer, "write", lambda *given: written.append(given[1]) or write(*given))
    return written


def test_the_picture_is_the_same_from_one_pixel_on(backend, rewritten, log):
    model = load("sd15")
    fast = engine("sd15", backend, filename_prefix=unique("products"), **RANGED)
    assert_same_picture(fast, model)
    assert_same_picture(fast, model, width=64, height=64, cfg=1.0)
    assert_same_picture(fast, model, width=104, height=136, batch=3)
    assert rewritten and "the engine failed" not in log.text


@pytest.mark.parametrize("kind", ["sd15", "sdxl"], ids=["whole", "even"])
def test_their_filters_take_a_lora(backend, rewritten, log, request, kind):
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
    assert rewritten and "the engine failed" not in log.text


@pytest.mark.gpu
def test_bf16_passes_the_check(rewritten, log):
    engine("sd15", "tensorrt_rtx", precision="bf16", filename_prefix=unique("products"))
    assert rewritten and "the engine failed" not in log.text


def test_a_range_is_judged_at_the_usual_size_and_one_size_at_its_own():
    def share(side, **settings):
        return usual_share(spec_for(load("sd15"), torch.float16, width=side, height=side, **settings))

    ranged = {"min_width": 64, "min_height": 64, "max_width": 512, "max_height": 512}
    assert [share(64, **ranged), share(256, **ranged), share(256)] == [1, 1 / 16, 1]
