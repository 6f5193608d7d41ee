"""Reforge's bundles: LoRAs through the weight map, and Anima's text adapter."""

import pickle
from pathlib import PureWindowsPath

import comfy.model_management
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_attention_multiply import attention_multiply

from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.runtime.errors import BundleError, OutOfProfileError, UnsupportedError

from support import (
    assert_differs,
    assert_matches,
    assert_same_picture,
    model_folder,
    prompt,
    run_node,
    sample,
    unique,
)
from support.adapters import convolutions, diffusers, kohya, lora_file, norm_diffs, with_lora
from support.legacy_files import reforge_bundle
from support.legacy_plans import (
    REFORGE,
    checkpoint,
    installed,
    load,
    onnx_plan,
    reforge_loader,
    tensorrt_plan,
    text_adapter,
    weight_map,
)

pytestmark = pytest.mark.usefixtures("comfyui")

KIND = "sdxl"
ON_WINDOWS = PureWindowsPath(r"D:\ComfyUI\models\diffusion_models")


@pytest.fixture(scope="module")
def parts(comfyui):
    plan = onnx_plan(KIND, REFORGE)
    tables = weight_map(KIND, plan)
    assert {transposed for _, transposed in tables["weights_shape"].values()} == {True, False}
    return plan, tables


@pytest.fixture(scope="module")
def prompts(comfyui):
    model = load(KIND)
    return {"positive": prompt(model, 1), "negative": prompt(model, 2), "width": 64, "height": 64}


def loaded(plan, tables, source=None):
    recorded = str(source or ON_WINDOWS / checkpoint(KIND).name)
    return reforge_loader(installed(reforge_bundle(plan, None, tables, recorded), "_LoRA.SDXL.bundle"), "SDXL")


def check_switching(fast, prompts):
    model = load(KIND)
    first = lora_file({**kohya(KIND), **convolutions(KIND), **norm_diffs(KIND)})
    second = lora_file(diffusers(KIND, seed=2))
    base = assert_same_picture(fast, model, **prompts)
    with_first = assert_same_picture(with_lora(fast, first), with_lora(model, first), **prompts)
    with_second = assert_same_picture(with_lora(fast, second, 0.8), with_lora(model, second, 0.8), **prompts)
    assert_differs(with_first, base)
    assert_differs(with_second, base)
    assert_matches(sample(fast, **prompts), base, model)
    comfy.model_management.unload_all_models()
    assert_matches(sample(with_lora(fast, first), **prompts), with_first, model)


def test_loras_are_applied_switched_and_removed(parts, prompts, log):
    check_switching(loaded(*parts), prompts)
    assert "patched weights reached the engine" in log.text and "back to its exported weights" in log.text


def test_a_node_reads_the_state_dict_of_a_model_that_has_been_sampled_with_a_lora(parts, prompts):
    lora = lora_file(kohya(KIND))
    fast, model = with_lora(loaded(*parts), lora), with_lora(load(KIND), lora)
    before = sample(fast, **prompts)
    fast, model = (attention_multiply("attn1", each, 1, 1, 1, 0) for each in (fast, model))
    assert_differs(assert_same_picture(fast, model, **prompts), before)


def test_a_write_through_the_state_dict_is_refused(parts):
    weights = loaded(*parts).model.diffusion_model.state_dict()
    with pytest.raises(UnsupportedError, match=r"writes directly to the weight 'out\.2\.bias'"):
        weights["out.2.bias"] += 1


@pytest.mark.gpu
@pytest.mark.full_on_gpu
def test_loras_on_a_real_plan_built_with_plain_refit(comfyui):
    graph, model = onnx_plan(KIND, REFORGE, rows=2, cells=16, tokens=77), load(KIND)
    fast = loaded(tensorrt_plan(graph, refit=True), weight_map(KIND, graph))
    check_switching(fast, {"positive": prompt(model, 1), "negative": prompt(model, 2)})


def test_a_patch_to_a_weight_that_the_map_lacks_is_refused_by_name(parts):
    plan, tables = parts
    missing = next(key for key in tables["weights_name"] if key.endswith("attn2.to_q.weight"))
    fast = loaded(plan, {name: {k: v for k, v in table.items() if k != missing} for name, table in tables.items()})
    with pytest.raises(UnsupportedError, match=f"lacks 1 of the .* such as '{missing}'"):
        with_lora(fast, lora_file(kohya(KIND)))


def test_another_checkpoint_under_the_recorded_name_is_never_mixed_in(parts, prompts):
    fast = loaded(*parts, source=checkpoint(KIND, seed=1))
    with pytest.raises(UnsupportedError, match=r"sdxl-1.*safetensors is not the checkpoint that .* was exported from"):
        sample(with_lora(fast, lora_file(kohya(KIND))), **prompts)
    assert_same_picture(fast, load(KIND), **prompts)


def test_the_checkpoint_gives_the_prediction_type_and_is_found_by_its_folder_among_namesakes(parts, prompts):
    name = f"{unique('whole')}.safetensors"
    for folder, seed in (("a", 1), ("b", 0), ("c", 1)):
        weights = safetensors.torch.load_file(checkpoint(KIND, seed))
        whole = {f"model.diffusion_model.{key}": weight for key, weight in weights.items()}
        whole |= {marker: torch.zeros(1) for marker in ("v_pred", "ztsnr") if folder == "b"}
        save(whole, model_folder("checkpoints") / folder / name)
    fast, lora = loaded(*parts, source=f"/srv/checkpoints/b/{name}"), lora_file(kohya(KIND))
    with_v = run_node("ModelSamplingDiscrete", model=load(KIND), sampling="v_prediction", zsnr=True)
    picture = assert_same_picture(with_lora(fast, lora), with_lora(with_v, lora), **prompts)
    assert_differs(picture, sample(with_lora(load(KIND), lora), **prompts))


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_without_a_usable_checkpoint_it_samples_and_refuses_loras_with_the_reason(parts, prompts, tmp_path, log):
    outside = save(safetensors.torch.load_file(checkpoint(KIND)), tmp_path / "outside.safetensors")
    pickled, damaged = (model_folder("diffusion_models") / (unique("bad") + end) for end in (".ckpt", ".safetensors"))
    pickled.write_bytes(pickle.dumps(_Touch(tmp_path / "unpickled")))
    damaged.write_bytes(checkpoint(KIND).read_bytes()[:5000])
    lora = lora_file(kohya(KIND))
    for source, reason in (
        (outside, "'outside.safetensors' is in neither checkpoints nor diffusion_models"),
        (pickled, "is a pickle"),
        (damaged, "cannot be read"),
        (checkpoint("sd15"), "is not its checkpoint"),
    ):
        log.clear()
        fast = loaded(*parts, source=source)
        assert reason in log.text
        with pytest.raises(UnsupportedError, match=f"cannot take a LoRA or a merge: .*{reason}"):
            with_lora(fast, lora)
    assert not (tmp_path / "unpickled").exists()
    assert_same_picture(fast, load(KIND), **prompts)
    pickled.unlink()
    damaged.unlink()


def test_the_type_in_the_files_name_comes_before_the_widget(parts, prompts, log):
    fast = reforge_loader(installed(parts[0], ".v1.5.SDXL.engine"), "SD15")
    assert_same_picture(fast, load(KIND), **prompts)
    assert "is loaded as SDXL, as its name says" in log.text


@pytest.mark.full
def test_anima_with_its_text_adapter_and_a_lora():
    model, plan = load("anima"), onnx_plan("anima", REFORGE, rows=2, cells=16, tokens=512)
    content = reforge_bundle(plan, text_adapter(), weight_map("anima", plan), str(checkpoint("anima")))
    fast = reforge_loader(installed(content, "_LoRA.Anima.bundle"), "sdxl_base")
    weights = torch.linspace(0.5, 1.5, 30)
    prompts = {"positive": prompt(model, 1, 30, t5xxl_weights=weights), "negative": prompt(model, 2, 9)}
    base = assert_same_picture(fast, model, height=120, **prompts)

    lora = kohya("anima")
    name = lora_file({key: tensor for key, tensor in lora.items() if "llm_adapter" not in key})
    assert_differs(assert_same_picture(with_lora(fast, name), with_lora(model, name), height=120, **prompts), base)
    with pytest.raises(UnsupportedError, match=r"such as 'diffusion_model\.llm_adapter\."):
        with_lora(fast, lora_file(lora))
    with pytest.raises(OutOfProfileError, match=r"prompt of 513 tokens \(it takes 512\)"):
        sample(fast, **{**prompts, "positive": prompt(model, 1, 513)})
    with pytest.raises(BundleError, match="has no text adapter"):
        reforge_loader(installed(plan), "Anima")
    with pytest.raises(BundleError, match="is not Anima's text adapter"):
        reforge_loader(installed(reforge_bundle(plan, plan), ".bundle"), "Anima")
