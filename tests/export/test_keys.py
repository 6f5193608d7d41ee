"""An engine is reused only with the code that made it."""

import importlib
from pathlib import Path

import comfy.ldm.flux.math
import comfy.ops
import pytest

from comfyui_tensorrt_anvil.export import code_digest
from comfyui_tensorrt_anvil.export.passes import lowering, planning
from comfyui_tensorrt_anvil.runtime.backends import trt_graph

from support import export, format_1, unique
from support.tiny import SIDE


@pytest.fixture
def updating(monkeypatch):
    """Reads a module's file with one more line, as after an update and a restart."""

    def forget():
        code_digest._digest.cache_clear()
        code_digest._read.cache_clear()

    def update(module):
        read = Path.read_bytes
        changed = Path(module.__file__)
        monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"# new\n" * (path == changed))
        forget()

    yield update
    forget()


def test_an_update_of_a_helper_module_or_of_the_planning_builds_again(comfyui, updating, empty_cache):
    def names():
        return export(format_1.tiny_flux(), "onnxruntime", filename_prefix=prefix, width=SIDE, height=SIDE)

    prefix = unique("updated")
    found = [names(), names()]
    for module in (comfy.ldm.flux.math, planning):
        updating(module)
        found.append(names())
    assert found[0] == found[1] and len(set(found)) == 3


@pytest.mark.parametrize(
    ("importer", "module", "counts"),
    [
        ("comfy.ldm.wan.model", comfy.ldm.flux.math, True),
        ("comfy.ldm.wan.model", comfy.ops, True),
        ("comfy.ldm.aura.mmdit", comfy.ldm.flux.math, False),
        (planning.__name__, lowering, True),
        ("comfyui_tensorrt_anvil.runtime.backends.trt_backend", trt_graph, True),
    ],
)
def test_the_digest_follows_imports_and_nothing_else(updating, importer, module, counts):
    importlib.import_module(importer)
    before = code_digest.code_digest([importer])
    updating(module)
    assert (code_digest.code_digest([importer]) != before) == counts


def test_the_digest_leaves_out_libraries_that_are_installed_beside_a_package(updating, tmp_path, monkeypatch):
    (tmp_path / "pack").mkdir()
    for name, text in {"pack/main": "import library, pack.helper", "pack/helper": "", "library": ""}.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    main = importlib.import_module("pack.main")
    before = code_digest.code_digest(["pack.main"])
    updating(main.library)
    assert code_digest.code_digest(["pack.main"]) == before
    updating(main.pack.helper)
    assert code_digest.code_digest(["pack.main"]) != before
