"""Saved workflows and API clients, through a real ComfyUI's prompt queue."""

import os
import shutil

import pytest

from comfyui_tensorrt_anvil.benchmarks import prompts
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.export.validate import relative_error
from comfyui_tensorrt_anvil.runtime.bundle.model import open_bundle
from comfyui_tensorrt_anvil.runtime.profile import Profile, Size

from support import TOLERANCE, checkpoint, load
from support.legacy_plans import checkpoint as predicting_noise
from support.legacy_plans import onnx_plan
from support.legacy_workflows import NAMES, as_prompt, saved

KIND = "sdxl"
ON_BOTH = pytest.mark.parametrize(
    "server", [("--cpu",), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"], indirect=True
)


def install(base):
    (base / "models" / "diffusion_models").mkdir(parents=True)
    (base / "models" / "tensorrt").mkdir()
    shutil.copy(predicting_noise(KIND), base / "models" / "diffusion_models" / checkpoint(KIND).name)
    return base


@pytest.fixture(scope="module")
def server(request, comfyui, tmp_path_factory):
    with running_server(install(tmp_path_factory.mktemp("legacy")), request.param) as running:
        yield running


def assert_same_as_pytorch(server, graph, loader, save):
    actual = server.latent(server.run(graph), save)
    expected = server.latent(server.run({**graph, loader: prompts.unet_loader(checkpoint(KIND).name)}), save)
    assert 0 < relative_error(actual, expected) < TOLERANCE[load(KIND).model_dtype()]


def run_saved(server, name):
    """The profile of the file that the first workflow writes, and that the second one names and samples with."""
    info = server.request("/object_info")
    server.run(as_prompt(saved(f"{name}_export"), info))
    sampling = as_prompt(saved(f"{name}_sample"), info)
    assert_same_as_pytorch(server, sampling, "1", "6")
    file_name, _ = sampling["1"]["inputs"].values()
    return open_bundle(server.base / "output" / "tensorrt" / file_name).manifest.profile


@ON_BOTH
@pytest.mark.full_on_gpu
def test_reforges_saved_workflows(server):
    assert run_saved(server, "reforge") == Profile(Size(1, 64, 72, 1), Size(2, 192, 128, 693), Size(4, 320, 256, 1155))


@ON_BOTH
@pytest.mark.full_on_gpu
def test_the_originals_saved_static_workflows(server):
    assert run_saved(server, "static") == Profile(Size(2, 320, 256, 1), Size(2, 320, 256, 77), Size(2, 320, 256, 1024))


@pytest.mark.full
@ON_BOTH
def test_the_originals_saved_dynamic_workflows(server):
    assert run_saved(server, "dynamic") == Profile(
        Size(1, 320, 256, 1), Size(2, 384, 320, 231), Size(4, 448, 512, 9856)
    )


@ON_BOTH
@pytest.mark.full_on_gpu
def test_swarmui_exports_moves_the_file_and_loads_it(server):
    sizes = {
        f"{side}_{end}": 512 if end == "max" else 256 for side in ("height", "width") for end in ("min", "opt", "max")
    }
    graph = {
        "4": prompts.unet_loader(checkpoint(KIND).name),
        "10": node(
            "DYNAMIC_TRT_MODEL_CONVERSION", model=("4", 0), filename_prefix="swarmtemptrt/0f8f-ad5b/", **sizes,
            batch_size_min=1, batch_size_opt=2, batch_size_max=4, context_min=1, context_opt=1, context_max=128,
            num_video_frames=25,
        ),
    }  # fmt: skip
    folder = server.base / "output" / "swarmtemptrt" / "0f8f-ad5b"
    assert not server.run(graph).outputs
    (file,) = folder.iterdir()
    assert file.name == "_$dyn-b-1-4-2-h-256-512-256-w-256-512-256_00001_.engine"
    name = os.path.join("模型 dir", "xl.safetensors_TensorRT.engine")
    moved = server.base / "models" / "tensorrt" / name
    moved.parent.mkdir()
    shutil.move(file, moved)
    folder.rmdir()
    moved.with_suffix(".json").write_text("{}")

    listed = server.request("/object_info/TensorRTLoader")["TensorRTLoader"]["input"]["required"]["unet_name"][0]
    assert isinstance(listed, list) and name in listed and not any(each.endswith(".json") for each in listed)
    loader = node("TensorRTLoader", unet_name=name, model_type="flux")
    assert_same_as_pytorch(server, {"1": loader, **prompts.sampling("1", 256, 256, steps=2)}, "1", "save")


@pytest.mark.parametrize("server", [("--cpu",)], ids=["cpu"], indirect=True)
def test_an_earlier_packs_plan_and_bad_inputs(server):
    (server.base / "models" / "tensorrt" / "old.engine").write_bytes(onnx_plan(KIND))
    sampling = {"unet": prompts.unet_loader(checkpoint(KIND).name), **prompts.sampling("unet", 64, 64)}
    sampling["sampler"]["inputs"]["model"] = ("1", 0)  # the random prompts take their width from the checkpoint

    def with_loader(name, model_type):
        return {"1": node("TensorRTLoader", unet_name=name, model_type=model_type), **sampling}

    outcome = server.attempt(with_loader("old.engine", "sd1.x"))
    assert outcome.status == "error" and "does not suit model_type 'sd1.x'" in outcome.error
    with pytest.raises(RuntimeError, match=r"'absent\.engine' not in"):
        server.run(with_loader("absent.engine", "sd1.x"))
    with pytest.raises(RuntimeError, match="'sd4' not in"):
        server.run(with_loader("old.engine", "sd4"))
    linked = {**with_loader(("name", 0), "sdxl_base"), "name": node("PrimitiveString", value="old.engine")}
    assert_same_as_pytorch(server, linked, "1", "save")
    # Reforge's loader has this default, which is not in its list.
    reforge = node("TensorRTLoaderNode", model_path="old.engine", model_type="sdxl_base")
    assert_same_as_pytorch(server, {"1": reforge, **sampling}, "1", "save")


@pytest.mark.full
def test_the_real_front_end_reads_the_saved_workflows_in_the_same_way(comfyui, tmp_path):
    from support.browser import open_comfyui

    with open_comfyui(install(tmp_path)) as editor:
        info = editor.server.request("/object_info")
        for name in NAMES:
            editor.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", saved(name))
            read = {
                key: {"class_type": each["class_type"], "inputs": each["inputs"]}
                for key, each in editor.prompt().items()
            }
            assert read == as_prompt(saved(name), info)
        assert not editor.errors
    assert len(NAMES) == 6
