"""Export a checkpoint to an engine file, as AnvilExport does, without a server."""

import argparse
import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

from ..runtime.errors import AnvilError
from .arguments import positive, require_checkpoint
from .host import add_folder_arguments, enter_comfyui, require_gpu
from .reply import Reply

_SETTINGS = {
    "width": "to tune for, in pixels (default: 1024)",
    "height": "likewise",
    "batch_size": "rows in one engine call; 2 is fastest with CFG (default: 1)",
    "frames": "in a clip, for video models (default: 1)",
    **{
        f"{end}_{axis}": f"the {word} that the engine takes (default: the tuned one)"
        for axis in ("width", "height", "batch_size")
        for end, word in (("min", "smallest"), ("max", "largest"))
    },
    "max_prompt_tokens": "the longest prompt (default: 1024)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint or diffusion model file")
    settings = parser.add_argument_group("AnvilExport's inputs")
    settings.add_argument("--filename-prefix", metavar="TEXT", help="the start of the name (default: anvil)")
    for name, text in _SETTINGS.items():
        settings.add_argument(f"--{name.replace('_', '-')}", type=positive, metavar="N", help=text)
    switch = argparse.BooleanOptionalAction
    settings.add_argument("--lora", action=switch, help="let LoRAs be applied later (default: on)")
    settings.add_argument("--controlnet", action=switch, help="add inputs for ControlNet (default: off)")
    settings.add_argument("--precision", help="such as fp16 or bf16 (default: auto)")
    settings.add_argument("--backend", help="tensorrt, tensorrt_rtx or onnxruntime (default: auto)")
    parser.set_defaults(filename_prefix="anvil", width=1024, height=1024, batch_size=1)
    parser.add_argument("--cpu", action="store_true", help="build for ONNX Runtime, as ComfyUI does with this flag")
    add_folder_arguments(parser)


def run(options: argparse.Namespace) -> Reply:
    require_checkpoint(options.checkpoint)
    enter_comfyui(options, options.cpu)
    if not options.cpu:
        require_gpu("An engine is built on the kind of GPU that will run it. --cpu builds one for ONNX Runtime.")
    import comfy.utils
    import torch

    from ..bridge import folders
    from ..bridge.exporting import ExportSettings, export_model

    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(ExportSettings)}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.INFO)
    comfy.utils.set_progress_bar_global_hook(_Tenths())
    try:
        with torch.inference_mode():
            engine, name = export_model(_load(options.checkpoint), ExportSettings(**chosen))
    finally:
        comfy.utils.set_progress_bar_global_hook(None)
    path, manifest = folders.export_folder() / name, engine.engine.bundle.manifest
    facts = {"built_with": manifest.built_with._asdict(), "dtype": manifest.dtype, "relative_error": manifest.error}
    return Reply({"file": path, "engine_name": name, "bytes": path.stat().st_size, **facts}, str(path))


def _load(checkpoint: Path) -> Any:
    import comfy.sd

    try:
        return comfy.sd.load_diffusion_model(str(checkpoint.absolute()))
    except Exception as error:
        raise AnvilError(
            f"ComfyUI could not load {checkpoint} as a diffusion model: {str(error).strip()}\n"
            "Check that the file is complete, and that ComfyUI's own loaders open it."
        ) from error


class _Tenths:
    """Progress as whole lines, which suit a log."""

    def __init__(self) -> None:
        self._shown = 0

    def __call__(self, done: int, total: int, preview: Any, **others: Any) -> None:
        if (tenths := 10 * done // total) > self._shown:
            self._shown = tenths
            print(f"{10 * tenths}%", file=sys.stderr, flush=True)
