"""How finely a graph is cut, and which pieces get tuned kernels."""

import dataclasses
import types

import pytest
import torch

from comfyui_tensorrt_anvil.benchmarks.vae_weights import narrow_seedvr2
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.bridge.load import dynamic_kernels as untuned
from comfyui_tensorrt_anvil.export import cutting
from comfyui_tensorrt_anvil.export.meta_model import block_matrices
from comfyui_tensorrt_anvil.export.passes import planning
from comfyui_tensorrt_anvil.export.passes.planning import Recipe, gets_static_kernels, pieces_to_tune
from comfyui_tensorrt_anvil.export.tracing import obtain_graph
from comfyui_tensorrt_anvil.runtime.backends.ort import OnnxRuntimeBackend
from comfyui_tensorrt_anvil.runtime.cut_program import Program
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size
from comfyui_tensorrt_anvil.runtime.progress import ignore_progress

from support import RANGED, assert_differs, assert_same_picture, engine, load, prompt, sample, unique
from support.adapters import convolutions, kohya, lora_file, with_lora
from support.controls import controlled, controlnet_for
from support.graphs import program_of, spec_for
from support.vaes import accelerate_vae, assert_on_engine_and_same, encode, load_vae, pictures


def recipe_for(kind):
    spec = spec_for(load(kind), torch.float32)
    return Recipe(spec, obtain_graph(spec, 23, folders.cache(), ignore_progress).onnx, {}, ())


@pytest.fixture
def wrong_when_tuned(comfyui, monkeypatch):
    """A backend with such a fault. The list gets each build's tuned shapes."""
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    monkeypatch.setattr(planning, "_LEAST_TUNED_PIXELS", 0)
    build, asked = OnnxRuntimeBackend.build, []

    def spoiled(backend, graph, shapes, constants, refittable, on_progress, tuned=()):
        asked.append(tuned)
        constants = {name: -weight for name, weight in constants.items()} if tuned else constants
        return build(backend, graph, shapes, constants, refittable, on_progress)

    monkeypatch.setattr(OnnxRuntimeBackend, "favours_fixed_shapes", True)
    monkeypatch.setattr(OnnxRuntimeBackend, "build", spoiled)
    return asked


def test_every_piece_is_tuned_after_a_cut_at_attention_and_none_after_one_at_products(comfyui, monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_TOKENS", 8)
    recipe = recipe_for("flux")
    shapes, matrices = recipe.spec.shape_ranges(), block_matrices(recipe.spec.meta_model)
    cut = cutting.cut_at_attention(recipe.graph, shapes)
    assert pieces_to_tune(cut) == list(range(len(cut.pieces)))
    cut = cutting.cut_at_attention(recipe.graph, shapes, matrices)
    assert len(cut.pieces) == 8  # the first and the last, and three for each kind of block
    assert pieces_to_tune(cut) == []


@pytest.mark.full_on_gpu
def test_a_long_unet_is_exported_in_even_pieces_for_a_range(in_three_pieces, backend, empty_cache, log):
    model, fast = load("sdxl"), engine("sdxl", backend, filename_prefix=unique("even"), **RANGED)
    assert_same_picture(fast, model, **controlled(model, controlnet_for(model)))
    assert_same_picture(fast, model, width=104, height=136, batch=3)
    assert [step.piece for step in program_of(fast).steps] == [0, 1, 2] and program_of(fast).own_kernels
    assert "one after another" not in log.text
    assert len(list(empty_cache.glob("*.kernels"))) == (3 if backend == "tensorrt_rtx" else 0)


@pytest.mark.full_on_gpu
def test_a_long_unet_is_exported_in_even_pieces_that_take_a_lora_and_a_controlnet(in_three_pieces, backend, log):
    model, fast = load("sdxl"), engine("sdxl", backend, filename_prefix=unique("even"), controlnet=True)
    assert [step.piece for step in program_of(fast).steps] == [0, 1, 2] and program_of(fast).own_kernels
    base, control = assert_same_picture(fast, model), controlled(model, controlnet_for(model))
    for adapter in (kohya, convolutions):  # inputs of the pieces, and constants in them
        lora = lora_file(adapter("sdxl"))
        assert_differs(assert_same_picture(with_lora(fast, lora), with_lora(model, lora)), base)
    assert_differs(assert_same_picture(fast, model, **control), base)
    assert torch.equal(sample(fast), base)
    assert "one after another" not in log.text


def test_a_program_that_does_not_mention_kernels_shares_them():
    text = '{"inputs": ["x"], "steps": [{"piece": 1, "inputs": ["x"], "outputs": ["y"]}]}'
    program = Program.from_tensor(torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))
    assert program.graph_key_of(1, "key") == "key"
    assert Program.from_tensor(program._replace(own_kernels=True).to_tensor()).graph_key_of(1, "key") == "key/1"


def test_a_unet_in_pieces_is_tuned_only_for_a_range_of_more_than_prompts(wrong_when_tuned):
    spec, backend = spec_for(load("sdxl"), torch.float32), OnnxRuntimeBackend(torch.device("cpu"))
    tuned = spec.profile.opt
    for low, wanted in ((tuned._replace(tokens=1), False), (tuned._replace(width=64), True), (tuned, False)):
        assert gets_static_kernels(dataclasses.replace(spec, profile=Profile(low, tuned, tuned)), backend) == wanted


@pytest.mark.full_on_gpu
def test_a_whole_unet_of_one_size_is_tuned(backend, empty_cache, monkeypatch):
    monkeypatch.setattr(planning, "_LEAST_TUNED_PIXELS", 0)
    monkeypatch.setattr(OnnxRuntimeBackend, "favours_fixed_shapes", True)
    build, tuned = planning._build_whole, []
    monkeypatch.setattr(planning, "_build_whole", lambda *given: tuned.append(given[-1]) or build(*given))
    model, lora = load("sd15"), lora_file(convolutions("sd15"))
    fast = engine("sd15", backend, filename_prefix=unique("one-size"))
    base = assert_same_picture(fast, model)
    for tokens in (154, 77):  # a refit must reach the dynamic-shape kernels and the tuned ones
        changed = assert_same_picture(with_lora(fast, lora), with_lora(model, lora), positive=prompt(model, 1, tokens))
        assert_differs(changed, base)
    assert tuned == [True]


@pytest.mark.parametrize("attention", ["engine", "pytorch"])
def test_a_model_whose_tuned_kernels_are_wrong_is_built_untuned(wrong_when_tuned, monkeypatch, log, attention):
    monkeypatch.setenv("ANVIL_ATTENTION", attention)
    fast = engine("flux", "onnxruntime", filename_prefix=unique("untuned"))
    assert log.text.count("so it is built untuned. The new engine does not match PyTorch") == 1
    assert ("program" in fast.engine.bundle.section("plan")) == (attention == "pytorch")
    assert_same_picture(fast, load("flux"))


def test_a_vae_is_tuned_for_its_tile_and_a_first_clips_edge_or_else_not_at_all(wrong_when_tuned, empty_cache, log):
    with narrow_seedvr2():
        vae = load_vae("seedvr2")
        assert_on_engine_and_same(encode, accelerate_vae(vae, "onnxruntime", tile="256"), vae, pictures(5, 32, 48))
    sizes = [[point["input"][2:] for point in tuned] for tuned in wrong_when_tuned]
    assert sizes == [[(256, 256)], [(256, 256), (32, 48)], [], []]
    assert "so it is built untuned. The new encoder does not match this VAE" in log.text


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", ["sd15", "flux"])
def test_an_engine_goes_back_and_forth_between_its_tuned_size_and_others(comfyui, log, kind):
    model, fast = load(kind), engine(kind, "tensorrt_rtx", **RANGED, width=256, height=256)
    for side, batch in ((256, 1), (136, 1), (256, 1), (256, 2)):
        assert_same_picture(fast, model, width=side, height=side, batch=batch)
    assert "built untuned" not in log.text


def test_a_large_call_on_general_kernels_says_so_once(comfyui, log, monkeypatch):
    fast = engine("sd15", "onnxruntime", **RANGED)
    sample(fast)
    monkeypatch.setattr(untuned, "_MOST_PIXELS", 2 * 96 * 96)
    sample(fast, width=136)
    monkeypatch.setattr(OnnxRuntimeBackend, "favours_fixed_shapes", True)
    sample(fast)
    sample(fast, width=96, height=96)
    assert "dynamic-shape kernels" not in log.text
    sample(fast, width=136)
    assert log.text.count("at 128x128 with a batch of 2, so a call at 136x128 with a batch of 2 runs on general") == 1


@pytest.mark.parametrize(
    ("least", "tuned", "rows", "says"), [(1, 6, 12, False), (1, 8, 12, True), (1, 8, 16, False), (8, 8, 12, False)]
)
def test_a_split_batch_is_tuned_if_all_its_pieces_are(comfyui, least, tuned, rows, says):
    size, architecture = Size(rows, 1024, 1024, 77), spec_for(load("sd15"), torch.float32).architecture
    profile = Profile(*(size._replace(rows=end) for end in (least, tuned, 8)))
    backend = types.SimpleNamespace(has_static_kernels=True)
    assert bool(untuned.dynamic_kernels_notice(architecture, backend, profile, size)) == says
