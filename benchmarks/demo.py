"""Exports, loads and samples through a real ComfyUI's prompt queue, and compares the result with PyTorch's."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..runtime.bundle import open_bundle
from . import prompts
from .comfyui import import_comfyui
from .server import Server, running_server

# Of the final latent. Sampling with CFG adds up the rounding of every call.
_LIMIT = 0.05


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py demo", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, help="a checkpoint or diffusion model file")
    source.add_argument(
        "--random", default="sd15", metavar="KIND", help="the random model: sd15 (default), sdxl, flux, ..."
    )
    parser.add_argument("--full-size", action="store_true", help="make the random model as large as the real one")
    parser.add_argument("--size", type=int, help="width and height in pixels")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)
    if options.checkpoint and not options.checkpoint.is_file():
        parser.error(f"there is no file {options.checkpoint}")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        base = Path(temporary)
        import_comfyui(base, cpu=True)
        from .stand_ins.models import MODELS

        if options.random not in MODELS:
            parser.error(f"--random is '{options.random}': choose from {', '.join(MODELS)}")
        if options.checkpoint:
            checkpoint, pixels = options.checkpoint.absolute(), 512
            print(f"Model: {checkpoint}, with random prompt embeddings.")
        else:
            from .random_weights import random_checkpoint, save

            weights = random_checkpoint(options.random, full_size=options.full_size)
            checkpoint = save(weights, base / "random" / f"{options.random}.safetensors")
            pixels = MODELS[options.random].pixels if options.full_size else 256
            scale = "full-size" if options.full_size else "small"
            print(f"No --checkpoint: using a {scale} {options.random} with random weights.")
            del weights
        paths = base / "paths.yaml"
        paths.write_text(json.dumps({"demo": {"diffusion_models": str(checkpoint.parent)}}), encoding="utf-8")
        flags = ["--extra-model-paths-config", str(paths)]
        if not torch.cuda.is_available():
            print("No GPU: ComfyUI runs on the CPU, and ONNX Runtime stands in for TensorRT.")
            flags.append("--cpu")
        print("Starting ComfyUI...", flush=True)
        try:
            with running_server(base, flags) as server:
                return compare(server, checkpoint.name, options.size or pixels, options.steps)
        except RuntimeError as error:
            print(error)
            return 1


def compare(server: Server, checkpoint: str, pixels: int, steps: int) -> int:
    from ..export.verify import relative_error

    print("Exporting...", flush=True)
    exported = server.run(prompts.export(checkpoint, pixels, pixels))
    (name,) = exported.outputs["export"]["text"]
    manifest = open_bundle(server.base / "models" / "tensorrt" / name).manifest

    def sample(loader: dict[str, Any]) -> tuple[torch.Tensor, float]:
        # The first run loads the model. Another seed keeps ComfyUI from answering the second from its cache.
        for seed in (0, 1):
            outcome = server.run({"model": loader, **prompts.sampling("model", pixels, pixels, seed, steps)})
        return server.latent(outcome), outcome.seconds["sampler"]

    print("Sampling...", flush=True)
    expected, pytorch_seconds = sample(prompts.unet_loader(checkpoint))
    actual, engine_seconds = sample(prompts.node("AnvilLoad", engine_name=name))
    error = relative_error(actual, expected)
    print(f"Backend:               {manifest.built_with}, {manifest.dtype}")
    print(f"Export:                {exported.seconds['export']:.1f} s")
    print(f"Error against PyTorch: {error:.2g} in the final latent, {manifest.error:.2g} in one call")
    print(f"PyTorch:               {pytorch_seconds:.2f} s for {steps} steps at {pixels}x{pixels}")
    print(f"Engine:                {engine_seconds:.2f} s ({pytorch_seconds / engine_seconds:.2f}x)")
    if not error <= _LIMIT:
        print(f"The error is above {_LIMIT}.")
        return 1
    return 0
