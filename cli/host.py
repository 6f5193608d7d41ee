"""The ComfyUI and the device that a subcommand works with."""

import argparse
import os
import sys
from pathlib import Path

from ..benchmarks.comfyui import PACK, UNPACKED, import_comfyui, is_comfyui
from ..runtime.errors import AnvilError


def add_comfyui_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--comfyui",
        type=Path,
        metavar="DIR",
        help="ComfyUI's folder (default: COMFYUI_PATH, or the one around this pack, this folder or this Python)",
    )


def add_folder_arguments(parser: argparse.ArgumentParser, models: bool = True) -> None:
    add_comfyui_argument(parser)
    for flag in ("--base-directory", "--models-directory") if models else ("--base-directory",):
        parser.add_argument(flag, type=Path, metavar="DIR", help="if ComfyUI is started with this flag, its value")


def locate_comfyui(chosen: Path | None) -> Path:
    if named := chosen or os.environ.get("COMFYUI_PATH"):
        if not is_comfyui(Path(named)):
            setting = "--comfyui" if chosen else "COMFYUI_PATH"
            raise AnvilError(f"{setting} is {named}, which is not ComfyUI. Give the folder that holds its main.py.")
        return Path(named).resolve()
    here, python = Path.cwd(), Path(sys.prefix)
    # A virtual environment is usually inside ComfyUI's folder, and the portable build's Python is beside it.
    nearby = (here, *here.parents, here / "ComfyUI", python.parent, python.parent / "ComfyUI")
    for folder in (*PACK.parents, *nearby, UNPACKED):
        if is_comfyui(folder):
            return folder.resolve()
    raise AnvilError(f"No ComfyUI was found around {here} or {python}. Give its folder with --comfyui.")


def enter_comfyui(options: argparse.Namespace, cpu: bool) -> None:
    """Make ComfyUI importable, with the folders that its server would have."""
    comfyui = locate_comfyui(options.comfyui)
    import_comfyui(options.base_directory or comfyui, cpu, comfyui)
    from comfy.cli_args import args

    args.models_directory = options.models_directory and str(options.models_directory)


def require_gpu(advice: str) -> None:
    import torch

    if torch.version.cuda is None or not torch.cuda.is_available():
        raise AnvilError(f"PyTorch {torch.__version__} finds no NVIDIA GPU. `trt-anvil doctor` says why. {advice}")
