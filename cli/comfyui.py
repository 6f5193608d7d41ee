"""Finds a real ComfyUI, and imports it. Needs only the standard library."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ..runtime.errors import AnvilError

PACK = Path(__file__).resolve().parents[1]
FOLDER_NAME = "ComfyUI-TensorRT-Anvil"
UNPACKED = PACK / ".venv" / "ComfyUI"
_DATA_FOLDERS = ("web", "example_workflows")
_CALLER = """
import importlib.util, sys
sys.path[:] = filter(None, sys.path)  # the current folder may be the pack, whose `nodes` would hide ComfyUI's
_, file, function, *arguments = sys.argv
spec = importlib.util.spec_from_file_location("comfyui_tensorrt_anvil", file)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
module, name = function.rsplit(".", 1)
getattr(importlib.import_module("." + module, spec.name), name)(*arguments)
"""


def is_comfyui(folder: Path) -> bool:
    return os.path.isdir(folder / "comfy") and os.path.isfile(folder / "folder_paths.py")


def comfyui_version(folder: Path) -> str:
    file = folder / "comfyui_version.py"
    found = file.is_file() and re.search(r'__version__ = "(.+)"', file.read_text(encoding="utf-8"))
    return found[1] if found else "of unknown version"


def find_comfyui(chosen: Path | None = None, unpack: Callable[[Path], None] | None = None) -> Path:
    """`unpack` makes one, if there is none."""
    if named := chosen or os.environ.get("COMFYUI_PATH"):
        if not is_comfyui(Path(named)):
            setting = "--comfyui" if chosen else "COMFYUI_PATH"
            raise AnvilError(f"{setting} is {named}, which is not ComfyUI. Give the folder that holds its main.py.")
        return Path(named).resolve()
    here, python = Path.cwd(), Path(sys.prefix)
    # A virtual environment is usually inside ComfyUI's folder, and the portable build's Python is beside it.
    nearby = (here, *here.parents, here / "ComfyUI", python.parent, python.parent / "ComfyUI")
    if found := next(filter(is_comfyui, (*PACK.parents, *nearby, UNPACKED)), None):
        return found.resolve()
    if unpack is None:
        raise AnvilError(
            f"No ComfyUI was found around {here} or {python}. Give its folder with --comfyui or COMFYUI_PATH."
        )
    unpack(UNPACKED)
    return UNPACKED


def import_comfyui(base_directory: Path, cpu: bool, comfyui: Path | None = None) -> None:
    """Set ComfyUI up in this process, with its models and outputs under `base_directory`."""
    sys.path.insert(0, str(comfyui or find_comfyui()))
    from comfy.cli_args import args

    args.cpu, args.base_directory = cpu, str(base_directory)


def copy_pack(target: Path) -> None:
    """What ComfyUI needs, and not the models or results that may lie in a checkout."""
    target.mkdir(parents=True, exist_ok=True)
    for path in PACK.iterdir():
        if path.name in _DATA_FOLDERS or os.path.isfile(path / "__init__.py"):
            shutil.copytree(path, target / path.name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        elif path.suffix in (".py", ".toml"):
            shutil.copyfile(path, target / path.name)


def this_python() -> list[str]:
    """The portable build starts its Python with -s, which hides the user's own packages."""
    return [sys.executable, *(["-s"] if sys.flags.no_user_site else [])]


def command_calling(function: str, *arguments: str | Path) -> list[str]:
    """Runs a function of this copy of the pack, such as 'cli.tiny_engine.report', in a new process."""
    return [*this_python(), "-c", _CALLER, str(PACK / "__init__.py"), function, *map(str, arguments)]
