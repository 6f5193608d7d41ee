"""One variant on one model, in servers that share a folder and nothing else."""

import contextlib
import json
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ...runtime.bundle.model import open_bundle
from ..server import Outcome, Prompt, Server, running_server
from ..vram import VramMeter, listed_vram
from ..workbench import polling
from . import graphs
from .entries import COMPILE_GRAPH, EXPORTED, KERNEL_KINDS, Settings, Subject
from .turns import alone, family_of

Figures = dict[str, Any]
_CACHES = ("ANVIL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
# A CUDA graph needs weights that stay where they are, and replays fastest from PyTorch's own allocator.
_FLAGS = {COMPILE_GRAPH: ["--disable-dynamic-vram", "--disable-cuda-malloc"]}
_FEW_STEPS = 3


@dataclass(frozen=True)
class Environment:
    comfyui: Path
    cpu: bool
    settings: Settings
    jobs: int = 1  # servers at a time


class Run(contextlib.ExitStack):
    _server: Server
    _meter: VramMeter | None

    def __init__(self, environment: Environment, subject: Subject, checkpoint: Path, variant: str, base: Path) -> None:
        super().__init__()
        self._environment, self._subject, self._checkpoint, self._variant = environment, subject, checkpoint, variant
        self._settings, self._base = environment.settings, base
        self._primed = base / "primed.txt"  # written after a first image, with the engine's name if there is one
        self._engine_name, self._has_sampled = "", False

    def cold(self) -> Figures:
        self.close()
        if self._base.exists():
            shutil.rmtree(self._base)
        return self._first_image(self._settings.steps)

    def warm(self) -> Figures:
        if not self._primed.exists():
            self._first_image(_FEW_STEPS)
        return self._first_image(self._settings.steps)

    def steady(self) -> tuple[Figures, dict[str, torch.Tensor]]:
        if not self._has_sampled:
            self._first_image(_FEW_STEPS)
        figures: Figures = {"peak_vram_bytes": None}
        # Each has its own seed, or ComfyUI would answer from its cache. Reading the VRAM would disturb a timed one.
        with polling(self._vram) as readings:
            self._sample(1, _FEW_STEPS)
        is_its_own = self._environment.jobs == 1 or listed_vram(self._server.process.pid) is not None
        if is_its_own and not self._environment.cpu:
            figures["peak_vram_bytes"] = max(readings)
        with self._alone():
            samplers = [self._sample(2 + index, self._settings.steps) for index in range(self._settings.runs)]
            timed = self._probe("TimeDenoiser")
        figures.update(_spread("sampler", [outcome.seconds["sampler"] for outcome in samplers]))
        calls = timed.outputs["sampler"]
        figures.update(_spread("call", calls["seconds"]), calls_per_step=calls["calls_per_step"][0])
        outputs = {"latent": self._server.latent(samplers[-1]), "call": self._server.latent(timed)}
        if broken := [kind for kind, values in outputs.items() if not values.isfinite().all()]:
            raise RuntimeError(f"Its {broken[0]} holds NaN or infinity, so its times mean nothing.")
        return figures, outputs

    def host(self) -> Figures:
        if not self._has_sampled:
            self._first_image(_FEW_STEPS)
        with self._alone():
            found = self._probe("TimeHost").outputs["sampler"]
        outside = [own - engine for own, engine in zip(found["seconds"], found["engine_seconds"], strict=True)]
        return {
            "seconds": statistics.median(found["seconds"]),
            "seconds_outside_engine": statistics.median(outside),
            **{name: int(found[name][0]) for name in ("synchronisations", "waits") if name in found},
        }

    def kernels(self) -> Figures:
        if not self._has_sampled:
            self._first_image(_FEW_STEPS)
        with self._alone():
            found = self._probe("TimeKernels").outputs["sampler"]
        seconds = {kind: found[kind][0] for kind in KERNEL_KINDS}
        if not any(seconds.values()):
            raise RuntimeError("PyTorch's profiler saw no kernel. It needs CUPTI, which this PyTorch may lack.")
        return seconds

    def log(self) -> bytes:
        file = self._base / "server.log"
        return file.read_bytes() if file.exists() else b""

    def _first_image(self, steps: int) -> Figures:
        """In a new server, from the first prompt to the first latent."""
        self.close()
        self._meter = None if self._environment.cpu else VramMeter()
        figures: Figures = {"seconds": 0.0}
        with _timed(figures, "server_start_seconds"):
            self._server = self.enter_context(self._started())
        if self._primed.exists():
            self._engine_name = self._primed.read_text(encoding="utf-8")
        elif self._variant in EXPORTED:
            figures["export"] = self._export()
        with _timed(figures, "seconds"):
            self._sample(0, steps)
        figures["seconds"] += figures.get("export", {}).get("seconds", 0)
        self._primed.write_text(self._engine_name, encoding="utf-8")
        self._has_sampled = True
        return figures

    def _export(self) -> Figures:
        pid = self._server.process.pid
        prompt = graphs.export(self._variant, self._checkpoint.name, self._subject, self._settings)
        figures: Figures = {}
        with polling(lambda: ram_of(pid)) as ram, polling(self._vram) as vram, _timed(figures, "seconds"):
            (self._engine_name,) = self._server.run(prompt).outputs["export"]["text"]
        file = self._base / "models" / "tensorrt" / self._engine_name
        manifest = open_bundle(file).manifest
        elements = sum(torch.Size(weight["shape"]).numel() for weight in manifest.weights.values())
        return {
            **figures,
            "built_with": str(manifest.built_with),
            "precision": manifest.precision,
            "weight_bytes": elements * getattr(torch, manifest.dtype).itemsize,
            "file_bytes": file.stat().st_size,
            "idle_ram_bytes": ram[0],
            "peak_ram_bytes": max(ram),
            "idle_vram_bytes": None if self._environment.cpu else vram[0],
            "peak_vram_bytes": None if self._environment.cpu else max(vram),
        }

    def _sample(self, seed: int, steps: int) -> Outcome:
        return self._run(graphs.sampling(self._subject, seed, steps))

    def _probe(self, probe: str) -> Outcome:
        return self._run(graphs.probing(probe, self._subject, self._settings.calls))

    def _run(self, graph: Prompt) -> Outcome:
        model = graphs.model(self._variant, self._checkpoint.name, self._engine_name, self._settings)
        return self._server.run({**model, **graph})

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return alone(self._server.process.pid) if self._environment.jobs > 1 else contextlib.nullcontext()

    def _vram(self) -> int:
        return self._meter.read(self._server.process.pid) if self._meter else 0

    @contextlib.contextmanager
    def _started(self) -> Iterator[Server]:
        base = self._base
        shutil.copytree(Path(__file__).parent / "probes", base / "custom_nodes" / "probes", dirs_exist_ok=True)
        paths = {"bench": {"diffusion_models": str(self._checkpoint.parent), "is_default": True}}
        (base / "paths.yaml").write_text(json.dumps(paths, ensure_ascii=False), encoding="utf-8")
        flags = ["--cpu"] if self._environment.cpu else _FLAGS.get(self._variant, [])
        flags = [*flags, "--extra-model-paths-config", str(base / "paths.yaml")]
        caches = {name: str(base / name.partition("_")[0].lower()) for name in _CACHES}
        try:
            with running_server(base, flags, comfyui=self._environment.comfyui, environment=caches) as server:
                yield server
        finally:
            self._has_sampled = False


@contextlib.contextmanager
def _timed(figures: Figures, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    figures[name] = time.perf_counter() - started


def _spread(name: str, seconds: list[float]) -> Figures:
    return {f"{name}_seconds": statistics.median(seconds), f"{name}_range": [min(seconds), max(seconds)]}


def ram_of(pid: int) -> int:
    total = 0
    for process in family_of(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
