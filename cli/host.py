"""The ComfyUI and the device that a subcommand works with."""

import argparse
from pathlib import Path

from ..runtime.errors import AnvilError
from .comfyui import find_comfyui, import_comfyui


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


def enter_comfyui(options: argparse.Namespace, cpu: bool) -> None:
    """Make ComfyUI importable, with the folders that its server would have."""
    comfyui = find_comfyui(options.comfyui)
    import_comfyui(options.base_directory or comfyui, cpu, comfyui)
    from comfy.cli_args import args

    args.models_directory = options.models_directory and str(options.models_directory)


def require_gpu(advice: str) -> None:
    import torch

    if torch.version.cuda is None or not torch.cuda.is_available():
        raise AnvilError(f"PyTorch {torch.__version__} finds no NVIDIA GPU. `trt-anvil doctor` says why. {advice}")
