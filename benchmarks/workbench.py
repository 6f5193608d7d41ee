"""What the demo and the benchmarks share: a folder for ComfyUI, a model in it, and timed samplers."""

import argparse
import contextlib
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..cli.comfyui import import_comfyui
from . import prompts
from .server import Prompt, Server, running_server


def model_options(parser: argparse.ArgumentParser, kind: str, narrow: bool, sized: bool = True) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, help="a checkpoint or diffusion model file")
    source.add_argument("--random", default=kind, metavar="KIND", help=f"a model with random weights (default: {kind})")
    parser.add_argument("--narrow", action=argparse.BooleanOptionalAction, default=narrow, help="make that model small")
    parser.set_defaults(size=None)
    if sized:
        parser.add_argument("--size", type=int, help="width and height in pixels")
    parser.add_argument("--folder", type=Path, help="keep models and engines here, for the next run")


@dataclass(frozen=True)
class Workbench:
    base: Path
    checkpoint: Path
    pixels: int

    @contextlib.contextmanager
    def server(self) -> Iterator[Server]:
        paths = self.base / "paths.yaml"
        paths.write_text(json.dumps({"ours": {"diffusion_models": str(self.checkpoint.parent)}}), encoding="utf-8")
        flags = ["--extra-model-paths-config", str(paths)]
        if not torch.cuda.is_available():
            print("No GPU: ComfyUI runs on the CPU, and ONNX Runtime stands in for TensorRT.")
            flags.append("--cpu")
        print("Starting ComfyUI...", flush=True)
        with running_server(self.base, flags) as server:
            yield server


@contextlib.contextmanager
def workbench(options: argparse.Namespace, samples_here: bool = False) -> Iterator[Workbench]:
    if options.checkpoint and not options.checkpoint.is_file():
        raise SystemExit(f"There is no file {options.checkpoint}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        base = (options.folder or Path(temporary)).absolute()
        base.mkdir(parents=True, exist_ok=True)
        import_comfyui(base, cpu=not (samples_here and torch.cuda.is_available()))
        if options.checkpoint:
            print(f"Model: {options.checkpoint}, with random prompt embeddings.")
            yield Workbench(base, options.checkpoint.absolute(), options.size or 512)
        else:
            yield _with_random_model(base, options)


def _with_random_model(base: Path, options: argparse.Namespace) -> Workbench:
    from .random_weights import random_checkpoint, save
    from .stand_ins.models import MODELS

    kind, scale = options.random, "small" if options.narrow else "full-size"
    if kind not in MODELS:
        raise SystemExit(f"--random is '{kind}'. Choose from: {', '.join(MODELS)}.")
    print(f"No --checkpoint: using a {scale} {kind} with random weights.", flush=True)
    path = base / "models" / "diffusion_models" / f"{kind}-{scale}.safetensors"
    if not path.exists():
        save(random_checkpoint(kind, full_size=not options.narrow), path)
    return Workbench(base, path, options.size or (256 if options.narrow else MODELS[kind].pixels))


class Sampled(NamedTuple):
    latent: torch.Tensor
    seconds: float
    said: list[str]  # by the node 'model', in the last run


def sample(server: Server, graph: Prompt, pixels: int, steps: int, runs: int = 1) -> Sampled:
    """KSampler on the graph's node 'model'. Each run has its own seed, or ComfyUI would answer from its cache."""
    _, *warm = (
        server.run({**graph, **prompts.sampling("model", pixels, pixels, seed, steps)}) for seed in range(runs + 1)
    )
    seconds = statistics.median(outcome.seconds["sampler"] for outcome in warm)
    return Sampled(server.latent(warm[-1]), seconds, warm[-1].texts.get("model", []))


@contextlib.contextmanager
def polling(read: Callable[[], int]) -> Iterator[list[int]]:
    """Readings every 5 ms for the length of the block."""
    readings, done = [read()], threading.Event()

    def poll() -> None:
        while not done.wait(0.005):
            readings.append(read())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def timed(work: Callable[[], object]) -> float:
    _wait_for_gpu()
    started = time.perf_counter()
    work()
    _wait_for_gpu()
    return time.perf_counter() - started


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
