"""`trt-anvil doctor`, and the install commands that it shares with the nodes."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from comfyui_tensorrt_anvil.cli.comfyui import PACK
from comfyui_tensorrt_anvil.runtime.backends.choice import install_command
from comfyui_tensorrt_anvil.runtime.backends.installing import Python
from comfyui_tensorrt_anvil.runtime.backends.native_libraries import conflict_notice, foreign_libraries_in

from support.command import trt_anvil

needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="loads a library by Linux's name for it")


def doctor(*arguments):
    status, result = trt_anvil("doctor", *arguments, "--json")
    assert result["ok"] == (status == 0)
    return status, {finding["subject"]: finding for finding in result["findings"]}


def with_first_on_path(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH")))))


def small_library(path):
    """Any real library does, under TensorRT's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(importlib.util.find_spec("psutil._psutil_linux").origin, path))


def test_a_working_install_is_ready(tmp_path):
    foreign = tmp_path / "custom_nodes" / "upscaler" / "bin" / "nvinfer_10.dll"
    foreign.parent.mkdir(parents=True)
    foreign.touch()
    status, findings = doctor("--cpu", "--base-directory", tmp_path)
    assert status == 0 and "built, ran and refitted a tiny engine" in findings["ONNX Runtime"]["detail"]
    assert torch.__version__ in findings["PyTorch"]["detail"] and findings["ComfyUI"]["state"] == "ok"
    assert str(foreign) in findings["Other TensorRT"]["detail"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(7)", "crashed with status 7"),
        pytest.param("raise OSError('a library is missing')", "a library is missing", marks=pytest.mark.full),
    ],
)
def test_a_broken_backend_and_a_second_copy_are_problems(tmp_path, monkeypatch, code, cause):
    (tmp_path / "onnxruntime.py").write_text(code)
    with_first_on_path(monkeypatch, tmp_path)
    for name in ("first", "second"):
        (tmp_path / "custom_nodes" / name).mkdir(parents=True)
        shutil.copy(PACK / "pyproject.toml", tmp_path / "custom_nodes" / name)
    status, findings = doctor("--cpu", "--base-directory", tmp_path)
    problems = {subject for subject, finding in findings.items() if finding["state"] == "PROBLEM"}
    assert (status, problems) == (1, {"ONNX Runtime", "This pack"})
    assert cause in findings["ONNX Runtime"]["detail"] and sys.executable in findings["ONNX Runtime"]["fix"]


@needs_rtx
@on_linux
@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_tensorrt_builds_and_a_library_loaded_first_is_named(tmp_path, monkeypatch):
    library = small_library(tmp_path / "libnvinfer.so.10")
    (tmp_path / "sitecustomize.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    with_first_on_path(monkeypatch, tmp_path)
    status, findings = doctor()
    assert (status, findings["GPU"]["state"]) == (1, "PROBLEM")
    assert "built a tiny engine. Without a GPU it was not run" in findings["TensorRT-RTX"]["detail"]
    assert f"has also loaded {library}," in findings["Other TensorRT"]["detail"]


@pytest.mark.gpu
def test_on_a_gpu_tensorrt_runs_and_refits():
    status, findings = doctor()
    assert status == 0 and torch.cuda.get_device_name() in findings["GPU"]["detail"]
    assert "built, ran and refitted" in findings["TensorRT-RTX"]["detail"]


@needs_rtx
def test_tensorrts_own_libraries_are_no_conflict(tmp_path):
    __import__("tensorrt_rtx_bindings")
    assert conflict_notice("tensorrt_rtx") == ""
    names = ("tensorrt_libs/libnvinfer.so.10", "pack/libnvinfer_plugin.so.10", "pack/lib/libnvinfer.so.8.6.1")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert foreign_libraries_in(tmp_path) == [tmp_path / names[-1]]


def test_install_commands_suit_the_python(tmp_path):
    portable = tmp_path / "Comfy UI" / "python_embeded" / "python.exe"
    portable.parent.mkdir(parents=True)
    (portable.parent / "python313._pth").touch()
    tools, package = Python.at(str(portable)).install_from_source("tensorrt-cu13>=10.15").splitlines()
    assert package == f'"{portable}" -s -m pip install --upgrade "tensorrt-cu13>=10.15"' and '"setuptools"' in tools
    plain = r"C:\ComfyUI\venv\Scripts\python.exe"
    assert Python.at(plain).install_from_source("a") == f'{plain} -m pip install --upgrade "a"'
    assert Python.at(plain, has_pip=False).install("a") == f'uv pip install --python {plain} "a"'
    for capability, wanted in (((9, 0), "==1.6.*"), ((8, 9), ">=1.6")):
        wheels = f'"tensorrt-rtx-cu12-libs{wanted}" "tensorrt-rtx-cu12-bindings{wanted}"'
        assert install_command("tensorrt_rtx", capability).endswith(wheels)
