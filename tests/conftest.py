import asyncio
import logging
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

runpy.run_path(str(Path(__file__).parents[1] / "run.py"))["import_pack"]()

from comfyui_tensorrt_anvil.cli.comfyui import import_comfyui  # noqa: E402

pytest.register_assert_rewrite("support")

_SHARED_BASE = "ANVIL_TEST_BASE"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow cases")
    parser.addoption("--cards", action="store_true", help="also build plans for each series of RTX cards")


def on_gpu(config):
    return torch.cuda.is_available() and config.option.markexpr.split(" ")[0] == "gpu"


def pytest_configure(config):
    # Workers inherit the folder, so an engine that one has built serves all.
    if _SHARED_BASE not in os.environ:
        base = os.environ[_SHARED_BASE] = tempfile.mkdtemp(prefix="anvil-")
        config.add_cleanup(lambda: shutil.rmtree(base, ignore_errors=True))
    os.environ["ANVIL_CACHE_DIR"] = str(Path(os.environ[_SHARED_BASE]) / "cache")
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // workers))
    # pytest would attach a handler to this logger, and PyTorch would then spend much of each export feeding it.
    logging.getLogger("torch.__trace").propagate = logging.getLogger("torch.__trace").disabled = True
    import_comfyui(Path(os.environ[_SHARED_BASE]), cpu=not on_gpu(config))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """What this run is not for is deselected, so that a skip always means something."""
    unwanted = {"gpu": not on_gpu(config), "cards": not config.option.cards, "full": not config.option.full}
    unwanted["full_on_gpu"] = on_gpu(config) and not config.option.full
    others = {item for item in items if any(unwanted.get(mark.name) for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
    if on_gpu(config):
        start_longest_first(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def start_longest_first(items, workers):
    """xdist hands each worker an equal run of the list. These lead the last runs, whose other tests build least."""
    longest = [item for item in items if item.get_closest_marker("longest") and not item.get_closest_marker("skip")]
    rest, items[:] = [item for item in items if item not in longest], []
    for left in range(workers, 0, -1):
        length = (len(longest) + len(rest)) // left
        first = [longest.pop() for _ in range(len(longest) // left)]
        items += first + rest[: length - len(first)]
        del rest[: length - len(first)]


@pytest.fixture(scope="session")
def comfyui():
    """ComfyUI's own node registry, with this pack in it."""
    import nodes

    import comfyui_tensorrt_anvil

    extras = Path(nodes.__file__).parent / "comfy_extras"
    for name in (
        "model_advanced", "model_merging", "freelunch", "pag", "model_downscale", "easycache", "cfg", "flux", "hooks",
        "lora_debug", "torch_compile", "slg", "edit_model", "sd3", "upscale_model", "frame_interpolation",
    ):  # fmt: skip
        assert asyncio.run(nodes.load_custom_node(str(extras / f"nodes_{name}.py"), module_parent="comfy_extras"))
    extension = asyncio.run(comfyui_tensorrt_anvil.comfy_entrypoint())
    for node in asyncio.run(extension.get_node_list()):
        nodes.NODE_CLASS_MAPPINGS[node.GET_SCHEMA().node_id] = node
    yield
    sys.modules["comfy.model_management"].unload_all_models()


@pytest.fixture(params=["onnxruntime", pytest.param("tensorrt_rtx", marks=pytest.mark.gpu)])
def backend(request, comfyui):
    return request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANVIL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO")
    return caplog
