"""Exports, loads and samples through a real ComfyUI's prompt queue, and compares the result with PyTorch's."""

import argparse

from ..runtime.bundle.model import open_bundle
from . import prompts
from .server import Server
from .workbench import Workbench, model_options, sample, workbench

# Of the final latent. Sampling with CFG adds up the rounding of every call.
_LIMIT = 0.05


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py demo", description=__doc__)
    model_options(parser, "sd15", narrow=True)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)
    try:
        with workbench(options) as bench, bench.server() as server:
            return compare(server, bench, options.steps)
    except RuntimeError as error:
        print(error)
        return 1


def compare(server: Server, bench: Workbench, steps: int) -> int:
    from ..export.validate import relative_error

    pixels = bench.pixels
    print("Exporting...", flush=True)
    exported = server.run(prompts.export(bench.checkpoint.name, pixels, pixels))
    (name,) = exported.outputs["export"]["text"]
    manifest = open_bundle(server.base / "models" / "tensorrt" / name).manifest
    print("Sampling...", flush=True)
    pytorch = sample(server, {"model": prompts.unet_loader(bench.checkpoint.name)}, pixels, steps)
    engine = sample(server, {"model": prompts.node("AnvilLoad", engine_name=name)}, pixels, steps)
    error = relative_error(engine.latent, pytorch.latent)
    print(f"Backend:               {manifest.built_with}, {manifest.dtype}")
    print(f"Export:                {exported.seconds['export']:.1f} s")
    print(f"Error against PyTorch: {error:.2g} in the final latent, {manifest.error:.2g} in one call")
    print(f"PyTorch:               {pytorch.seconds:.2f} s for {steps} steps at {pixels}x{pixels}")
    print(f"Engine:                {engine.seconds:.2f} s ({pytorch.seconds / engine.seconds:.2f}x)")
    if not error <= _LIMIT:
        print(f"The error is above {_LIMIT}.")
        return 1
    return 0
