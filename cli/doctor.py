"""Check the GPU, the driver and the packages, build and run a tiny engine, and say what to install."""

import argparse
import importlib.metadata
import json
import platform
import re
import site
import subprocess
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.backends.installing import Python
from ..runtime.errors import AnvilError
from .comfyui import PACK, comfyui_version, command_calling, find_comfyui
from .host import add_folder_arguments
from .link import copies_in
from .machine import driver_version
from .reply import DONE, FAILED, Reply

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
_OLDEST = {"onnx": (1, 19), "onnx-ir": (0, 1, 12), "safetensors": (0, 4, 3), "numpy": (1, 25)}
_OLDEST_COMFYUI = (0, 30)
_TRIAL_SECONDS = 600


class Finding(NamedTuple):
    subject: str
    state: str
    detail: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="check for a ComfyUI that is started with --cpu")
    add_folder_arguments(parser, models=False)


def run(options: argparse.Namespace) -> Reply:
    python = Python.running()
    kind = ", embedded" if python.is_embedded else ""
    findings = [
        Finding("Python", OK, f"{platform.python_version()}{kind}, on {platform.platform()}: {python.executable}"),
        *_comfyui(options),
        *_packages(python),
        *_machine(options.cpu),
    ]
    problems = [finding.subject for finding in findings if finding.state == PROBLEM]
    verdict = f"Not ready: {', '.join(dict.fromkeys(problems))}." if problems else "Ready."
    text = "\n".join([*map(_as_text, findings), "", verdict])
    return Reply({"findings": [finding._asdict() for finding in findings]}, text, FAILED if problems else DONE)


def _as_text(finding: Finding) -> str:
    head = f"{finding.state:<8}{finding.subject:<16}"
    body = "\n".join(filter(None, (finding.detail, finding.fix)))
    return head + textwrap.indent(body, " " * len(head)).lstrip()


def _comfyui(options: argparse.Namespace) -> Iterator[Finding]:
    try:
        comfyui = find_comfyui(options.comfyui)
    except AnvilError as error:
        yield Finding("ComfyUI", PROBLEM, str(error))
        return
    version = comfyui_version(comfyui)
    if _release(version) >= _OLDEST_COMFYUI:
        yield Finding("ComfyUI", OK, f"{version} in {comfyui}")
    else:
        yield Finding("ComfyUI", PROBLEM, f"{version} in {comfyui}", f"Update it to {_dotted(_OLDEST_COMFYUI)}.")
    custom_nodes = (options.base_directory or comfyui) / "custom_nodes"
    copies = copies_in(custom_nodes)
    if len(copies) > 1:
        yield Finding("This pack", PROBLEM, f"loaded twice: {', '.join(map(str, copies))}", "Remove all but one.")
    elif copies:
        yield Finding("This pack", OK, str(copies[0]))
    else:
        # Only a note, as extra_model_paths.yaml can name more folders for custom nodes.
        yield Finding("This pack", NOTE, f"{PACK} is not in {custom_nodes}", "`trt-anvil link` puts it there.")
    yield from _other_libraries([custom_nodes, *map(Path, site.getsitepackages())])


def _other_libraries(folders: list[Path]) -> Iterator[Finding]:
    try:
        from ..runtime.backends.native_libraries import foreign_libraries_in
    except ImportError:
        return  # this is not ComfyUI's Python, which the other findings say
    for path in (path for folder in folders for path in foreign_libraries_in(folder)):
        yield Finding(
            "Other TensorRT",
            NOTE,
            f"{path} takes the place of classic TensorRT's own library in a ComfyUI that loads it first.",
            "If TensorRT passes here and fails in ComfyUI, disable the node pack that uses it.",
        )


def _packages(python: Python) -> Iterator[Finding]:
    for name, oldest in _OLDEST.items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            version = "not installed"
        if _release(version) >= oldest:
            yield Finding(name, OK, version)
        else:
            yield Finding(name, PROBLEM, version, python.install(f"{name}>={_dotted(oldest)}"))


def _machine(cpu: bool) -> Iterator[Finding]:
    try:
        import torch

        from ..runtime.backends.choice import flavours_for, install_command
        from ..runtime.backends.ort import ONNXRUNTIME
        from ..runtime.engine import TITLES
    except (ImportError, OSError) as error:
        yield Finding("PyTorch", PROBLEM, f"cannot be used ({error})", "Run this with ComfyUI's own Python.")
        return
    yield Finding("PyTorch", OK, f"{torch.__version__}, for CUDA {torch.version.cuda or '(none)'}")
    on_gpu = not cpu and torch.version.cuda is not None and torch.cuda.is_available()
    capability = torch.cuda.get_device_capability(0) if on_gpu else None
    if on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        detail = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
        yield Finding("GPU", OK, f"{detail}, driver {driver_version() or 'unknown'}")
    elif not cpu:
        yield _why_no_gpu(torch.version.cuda)

    names = (ONNXRUNTIME,) if cpu else flavours_for(capability)
    trials = {name: _trial(name, "cuda:0" if on_gpu else "cpu") for name in names}
    # `auto` takes the first backend that opens, so a later one that works does not make up for it.
    chosen = next((name for name, trial in trials.items() if trial["opens"]), None)
    for name, trial in trials.items():
        matters = chosen in (name, None)
        if trial["works"]:
            taken = " Backend `auto` takes this one." if matters and on_gpu else ""
            yield Finding(TITLES[name], OK, trial["detail"] + taken)
        else:
            fix = f"To install or update it:\n{install_command(name, capability)}"
            yield Finding(TITLES[name], PROBLEM if matters else NOTE, trial["detail"], fix)
        if trial["conflict"]:
            yield Finding("Other TensorRT", NOTE, trial["conflict"])


def _why_no_gpu(cuda: str | None) -> Finding:
    driver = driver_version()
    if driver is None:
        detail, fix = "nvidia-smi finds no NVIDIA GPU", "Install NVIDIA's driver, or use --cpu here and in ComfyUI."
    elif cuda is None:
        detail = f"driver {driver}, but this PyTorch has no CUDA"
        fix = "Install a CUDA build, as ComfyUI's README says."
    else:
        detail = f"PyTorch cannot use driver {driver}"
        fix = f"Update the driver to one for CUDA {cuda}, and check CUDA_VISIBLE_DEVICES."
    return Finding("GPU", PROBLEM, detail, fix)


def _trial(backend: str, device: str) -> dict[str, Any]:
    """In a process of its own, which a broken library may crash, and in which no other backend is loaded."""
    command = command_calling("cli.tiny_engine.report", backend, device)
    try:
        result = subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS)
        output, errors, end = result.stdout, result.stderr, f"crashed with status {result.returncode}"
    except subprocess.TimeoutExpired as error:
        output, errors, end = error.stdout or b"", error.stderr or b"", f"took more than {_TRIAL_SECONDS} s"
    last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
    trial = {"opens": True, "works": False, "conflict": "", "detail": f"Its trial {end}. {last_words}".strip()}
    for line in re.findall(rb'^\{".*\}(?=\r?$)', output, re.MULTILINE):
        trial.update(json.loads(line))
    return trial


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
