"""Export a checkpoint or a VAE to engine files, as AnvilExport and AnvilExportVAE do, without a server."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..runtime.errors import AnvilError
from .arguments import positive, require_checkpoint
from .host import add_folder_arguments, enter_comfyui, require_gpu
from .reply import Reply

_NUMBERS = {
    "width": "to tune for, in pixels (default: 1024)",
    "height": "likewise",
    "batch_size": "rows in one engine call; 2 is fastest with CFG (default: 1)",
    **{
        f"{end}_{axis}": f"the {word} that the engine takes (default: the tuned one)"
        for axis in ("width", "height", "batch_size")
        for end, word in (("min", "smallest"), ("max", "largest"))
    },
    "max_prompt_tokens": "the longest prompt (default: 1024)",
}
_OF_BOTH = ("filename_prefix", "frames", "backend")
_OF_MODELS, _OF_VAES = (*_NUMBERS, "lora", "controlnet", "precision"), ("target", "tile")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint or diffusion model file, or with --vae a VAE's")
    parser.add_argument("--filename-prefix", default="anvil", metavar="TEXT", help="of the name (default: anvil)")
    parser.add_argument("--frames", type=positive, metavar="N", help="in a clip, for video models and SeedVR2's VAE")
    parser.add_argument("--backend", help="tensorrt, tensorrt_rtx or onnxruntime (default: auto)")
    parser.add_argument("--cpu", action="store_true", help="build for ONNX Runtime, as ComfyUI does with this flag")
    add_folder_arguments(parser)

    model = parser.add_argument_group("AnvilExport's inputs")
    for name, text in _NUMBERS.items():
        model.add_argument(_flag(name), type=positive, metavar="N", help=text)
    switch = argparse.BooleanOptionalAction
    model.add_argument("--lora", action=switch, help="let LoRAs be applied later (default: on)")
    model.add_argument("--controlnet", action=switch, help="add inputs for ControlNet (default: off)")
    model.add_argument("--precision", help="such as fp16, bf16 or fp8 (default: auto)")

    vae = parser.add_argument_group("AnvilExportVAE's inputs")
    vae.add_argument("--vae", action="store_true", help="the file is a VAE")
    vae.add_argument("--target", help="encoder, decoder or both (default: both)")
    vae.add_argument("--tile", help="in pixels (default: auto)")


def run(options: argparse.Namespace) -> Reply:
    require_checkpoint(options.checkpoint)
    own, foreign = (_OF_VAES, _OF_MODELS) if options.vae else (_OF_MODELS, _OF_VAES)
    if stray := ", ".join(map(_flag, _given(options, foreign))):
        advice = "a VAE's engine. Leave that out" if options.vae else "a model's engine. Add --vae for a VAE"
        raise AnvilError(f"{stray} would have no effect on {advice}.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.INFO)
    enter_comfyui(options, options.cpu)
    if not options.cpu:
        require_gpu("An engine is built on the kind of GPU that will run it. --cpu builds one for ONNX Runtime.")
    import torch

    from ..bridge import folders

    export = _export_vae if options.vae else _export_model
    with _reporting_progress(), torch.inference_mode():
        manifests = export(options.checkpoint.absolute(), _given(options, (*_OF_BOTH, *own)))
    engines = [_facts(name, folders.engine_path(name), manifest) for name, manifest in manifests.items()]
    return Reply({"engines": engines}, "\n".join(str(engine["file"]) for engine in engines))


def _export_model(checkpoint: Path, settings: dict[str, Any]) -> dict[str, Any]:
    import comfy.sd
    import comfy.utils

    from ..bridge import folders
    from ..bridge.exporting import ExportSettings, export_model
    from ..runtime.bundle.model import open_bundle

    with _loading(checkpoint, "a diffusion model"):
        # A whole checkpoint marks v-prediction and EDM outside its network, where only this loader looks.
        if any(key.startswith("model.diffusion_model.") for key in comfy.utils.load_torch_file(str(checkpoint))):
            model = comfy.sd.load_checkpoint_guess_config(str(checkpoint), output_vae=False, output_clip=False)[0]
        else:
            model = comfy.sd.load_diffusion_model(str(checkpoint))
    settings = {"width": 1024, "height": 1024, "batch_size": 1, **settings}
    _, name = export_model(model, ExportSettings(**settings))
    return {name: open_bundle(folders.engine_path(name)).manifest}


def _export_vae(checkpoint: Path, settings: dict[str, Any]) -> dict[str, Any]:
    import comfy.sd
    import comfy.utils

    from ..bridge import folders
    from ..bridge.vae.jobs import export_vae
    from ..runtime.bundle.vae import open_vae_file

    with _loading(checkpoint, "a VAE"):
        weights, metadata = comfy.utils.load_torch_file(str(checkpoint), return_metadata=True)
        vae = comfy.sd.VAE(sd=weights, metadata=metadata)
        vae.throw_exception_if_invalid()
    return {name: open_vae_file(folders.engine_path(name)).manifest for name in export_vae(vae, **settings)}


def _facts(name: str, file: Path, manifest: Any) -> dict[str, Any]:
    facts = {"file": file, "engine_name": name, "bytes": file.stat().st_size}
    if manifest is not None:  # a bare plan has none
        precision = getattr(manifest, "precision", manifest.dtype)  # a VAE has only its dtype
        facts.update(built_with=manifest.built_with._asdict(), precision=precision, relative_error=manifest.error)
    return facts


def _given(options: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@contextlib.contextmanager
def _loading(checkpoint: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AnvilError(
            f"ComfyUI could not load {checkpoint} as {kind}: {str(error).strip()}\n"
            "Check that the file is complete, and that ComfyUI's own loaders open it."
        ) from error


@contextlib.contextmanager
def _reporting_progress() -> Iterator[None]:
    """As whole lines, which suit a log."""
    import comfy.utils

    shown = 0

    def report(done: int, total: int, preview: Any, **others: Any) -> None:
        nonlocal shown
        if (tenths := 10 * done // total) > shown:
            shown = tenths
            print(f"{10 * tenths}%", file=sys.stderr, flush=True)

    comfy.utils.set_progress_bar_global_hook(report)
    try:
        yield
    finally:
        comfy.utils.set_progress_bar_global_hook(None)
