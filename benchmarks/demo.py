"""Exports, loads and samples through a real ComfyUI's prompt queue, and compares the result with PyTorch's."""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from ..cli.comfyui import import_comfyui
from ..runtime.bundle.model import open_bundle
from . import prompts
from .server import Prompt, Server, running_server

# Of the final latent. Sampling with CFG adds up the rounding of every call.
_LIMIT = 0.05


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py demo", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, help="a checkpoint or diffusion model file")
    source.add_argument("--random", default="sd15", metavar="KIND", help="a model with random weights (default: sd15)")
    parser.add_argument("--narrow", action=argparse.BooleanOptionalAction, default=True, help="make that model small")
    parser.add_argument("--size", type=int, help="width and height in pixels")
    parser.add_argument("--folder", type=Path, help="keep models and engines here, for the next run")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)
    if options.checkpoint and not options.checkpoint.is_file():
        raise SystemExit(f"There is no file {options.checkpoint}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        base = (options.folder or Path(temporary)).absolute()
        base.mkdir(parents=True, exist_ok=True)
        import_comfyui(base, cpu=True)
        checkpoint, pixels = _model(options, base)
        paths = base / "paths.yaml"
        paths.write_text(json.dumps({"ours": {"diffusion_models": str(checkpoint.parent)}}), encoding="utf-8")
        flags = ["--extra-model-paths-config", str(paths)]
        if not torch.cuda.is_available():
            print("No GPU: ComfyUI runs on the CPU, and ONNX Runtime stands in for TensorRT.")
            flags.append("--cpu")
        print("Starting ComfyUI...", flush=True)
        try:
            with running_server(base, flags) as server:
                return _compare(server, checkpoint.name, options.size or pixels, options.steps)
        except RuntimeError as error:
            print(error)
            return 1


def _model(options: argparse.Namespace, base: Path) -> tuple[Path, int]:
    """Its file, and the usual side of its pictures."""
    from .random_weights import random_checkpoint, save
    from .stand_ins.models import MODELS

    if options.checkpoint:
        print(f"Model: {options.checkpoint}, with random prompt embeddings.")
        return options.checkpoint.absolute(), 512
    kind, scale = options.random, "small" if options.narrow else "full-size"
    if kind not in MODELS:
        raise SystemExit(f"--random is '{kind}'. Choose from: {', '.join(MODELS)}.")
    print(f"No --checkpoint: using a {scale} {kind} with random weights.", flush=True)
    path = base / "models" / "diffusion_models" / f"{kind}-{scale}.safetensors"
    if not path.exists():
        save(random_checkpoint(kind, full_size=not options.narrow), path)
    return path, 256 if options.narrow else MODELS[kind].pixels


def _compare(server: Server, checkpoint: str, pixels: int, steps: int) -> int:
    from ..export.validate import relative_error

    def sample(graph: Prompt) -> tuple[torch.Tensor, float]:
        """The second run, which has its own seed, or ComfyUI would answer from its cache."""
        _, warm = (server.run({**graph, **prompts.sampling("model", pixels, pixels, seed, steps)}) for seed in (0, 1))
        return server.latent(warm), warm.seconds["sampler"]

    print("Exporting...", flush=True)
    exported = server.run(prompts.export(checkpoint, pixels, pixels))
    (name,) = exported.outputs["export"]["text"]
    manifest = open_bundle(server.base / "models" / "tensorrt" / name).manifest
    print("Sampling...", flush=True)
    expected, in_pytorch = sample({"model": prompts.unet_loader(checkpoint)})
    actual, on_engine = sample({"model": prompts.node("AnvilLoad", engine_name=name)})
    error = relative_error(actual, expected)
    print(f"Backend:               {manifest.built_with}, {manifest.dtype}")
    print(f"Export:                {exported.seconds['export']:.1f} s")
    print(f"Error against PyTorch: {error:.2g} in the final latent, {manifest.error:.2g} in one call")
    print(f"PyTorch:               {in_pytorch:.2f} s for {steps} steps at {pixels}x{pixels}")
    print(f"Engine:                {on_engine:.2f} s ({in_pytorch / on_engine:.2f}x)")
    if not error <= _LIMIT:
        print(f"The error is above {_LIMIT}.")
        return 1
    return 0
