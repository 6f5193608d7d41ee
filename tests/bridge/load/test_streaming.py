"""An engine that does not fit in VRAM keeps some of its matrices in RAM."""

import pytest
import torch

from comfyui_tensorrt_anvil.export import resources
from comfyui_tensorrt_anvil.runtime import placement
from comfyui_tensorrt_anvil.runtime.errors import ShortageError
from comfyui_tensorrt_anvil.runtime.program.runner import program_in

from support import assert_differs, assert_same_picture, engine, load, sample, unique
from support.adapters import kohya, lora_file, with_lora
from support.streaming import no_vram_to_spare

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("comfyui")]
GPU = torch.device("cuda", 0)


def test_as_many_matrices_as_needed_go_to_shared_pinned_blocks(monkeypatch):
    monkeypatch.setattr(placement, "_BLOCK_BYTES", 2**13)
    weights = {name: torch.randn(33, 30) for name in "abcd"} | {"bias": torch.randn(10)}
    for room, streamed in ((2**20, ""), (4100, "bcd"), (0, "abcd")):
        placed = placement.place(weights, GPU, room)
        assert "".join(name for name, weight in placed.items() if weight.is_pinned()) == streamed
        assert all(torch.equal(placed[name].cpu(), weights[name]) for name in weights)
        assert all(weight.data_ptr() % 256 == 0 for weight in placed.values())
    with pytest.raises(ShortageError, match=r"4398\.0 GB of the engine's weights do not fit in VRAM, and only"):
        placement.place({"huge": torch.zeros(1, 1).expand(2**20, 2**20)}, GPU, 0)


@pytest.mark.parametrize(
    ("holes", "precision"),
    [
        ((), "auto"),
        *(pytest.param(["attention"], each, marks=pytest.mark.full) for each in ("auto", "fp8")),
        pytest.param(["attention", "linear"], "auto", marks=pytest.mark.full),
    ],
)
def test_a_streamed_engine_gives_the_same_picture_with_a_lora_and_comes_back(monkeypatch, log, holes, precision):
    for hole, variable in {"attention": "ANVIL_ATTENTION", "linear": "ANVIL_PRODUCTS"}.items() if holes else ():
        monkeypatch.setenv(variable, "pytorch" if hole in holes else "engine")
    fast = engine("flux", "tensorrt_rtx", precision=precision)
    assert set(holes) <= {step.op for step in program_in(fast.engine.bundle.section("plan")).steps}
    patched = with_lora(fast, lora_file(kohya("flux")))
    plain, expected = sample(fast), sample(patched)
    assert_differs(plain, expected)
    matrices = sum(each.nbytes for each in fast.engine.bundle.section("bound").values() if each.ndim == 2)
    with no_vram_to_spare():
        assert torch.equal(sample(patched), expected) and torch.equal(sample(fast), plain)
        assert torch.equal(sample(patched), expected)
        assert fast.loaded_size() == fast.model_size() - matrices
    assert log.text.count("are streamed from RAM") == 1
    assert torch.equal(sample(patched), expected) and fast.loaded_size() == fast.model_size()


def test_a_unets_matrices_are_streamed_too():
    fast = engine("sd15", "tensorrt_rtx")
    whole = sample(fast)
    with no_vram_to_spare():
        assert torch.equal(sample(fast), whole) and fast.loaded_size() < fast.model_size()


@pytest.mark.full
def test_a_model_larger_than_the_gpu_is_exported_with_lora_off(monkeypatch):
    monkeypatch.setattr(resources, "room_for_check", lambda *given: 0)
    monkeypatch.setattr("comfyui_tensorrt_anvil.export.build.room_for_check", lambda *given: 0)
    fast = engine("flux", "tensorrt_rtx", lora=False, filename_prefix=unique("large"))
    monkeypatch.undo()
    assert_same_picture(fast, load("flux"))
    whole = sample(fast)
    with no_vram_to_spare():
        assert torch.equal(sample(fast), whole) and fast.loaded_size() < fast.model_size()
