"""Gets a job's variants ready, times each, and then profiles each."""

import contextlib
import gc
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management as memory
import torch

from ...bridge.accelerate.attention import fastest_exact_attention
from ...bridge.accelerate.compiler import forget_choices
from ...export.validate import relative_error
from ..subjects import (
    ACCELERATE,
    COLD,
    COMPILE,
    COMPILE_GRAPH,
    EXPORTED,
    KERNEL_KINDS,
    KERNELS,
    LORA,
    PYTORCH,
    STEADY,
    WARM,
    Job,
)
from ..vram import VramMeter, polling
from . import Channel
from .task import timed
from .tasks import TASKS

Figures = dict[str, Any]
# The first that matches. Inductor and TensorRT name their own small kernels after the neighbouring layers.
_KINDS = {
    "transfers": "^Memcpy (HtoD|DtoH)",
    "rest": "^triton_(poi|red|per)|^__myl_",
    "attention": "mha|flash|sdpa",
    "convolutions": "conv(Fwd|olve|2d|3d)|fprop|dgrad|winograd",
    "matmuls": "gem[mv]|matmul|nvjet|cutlass|_fc_|^triton_tem",
}
_LISTED_KERNELS = 40


@torch.inference_mode()
def measure(job: Job, channel: Channel) -> None:
    worker = _Worker(job, channel)
    with contextlib.nullcontext() if job.is_shared else channel.turn():
        worker.get_ready()
        with worker.alone():
            worker.time()
            worker.profile()  # last, as a profiler slows its process from then on
        worker.read_profiles()


class _Worker:
    def __init__(self, job: Job, channel: Channel) -> None:
        self._job, self._channel, self._device = job, channel, memory.get_torch_device()
        self._made: dict[str, Any] = {}  # all are kept, as dropping a clone can unpin the weights that they share
        self._profilers: dict[str, list[Any]] = {}
        self._task = TASKS[job.subject.task](job)
        self._has_chosen = not job.is_shared

    def get_ready(self) -> None:
        self._choose_attention()
        self._made[PYTORCH] = self._task.variant(PYTORCH)
        self._expected, seconds = self._task.run(self._made[PYTORCH]), dict[str, float]()
        for variant in self._job.parts:
            with self._running(variant):
                making, self._made[variant] = timed(self._task.variant, variant)
                running, _ = timed(self._task.run, self._made[variant], is_brief=True)
            seconds[variant] = making + running + (seconds.get(COMPILE, 0) if variant == COMPILE_GRAPH else 0)
            Path(self._job.folder, variant).touch()  # its caches are filled
            for part in {COLD, WARM}.intersection(self._job.parts[variant]):
                self._send(variant, part, {"seconds": seconds[variant], "machine_was_busy": self._job.is_shared})

    def time(self) -> None:
        for variant in self._wanting(STEADY):
            with self._running(variant):
                self._send(variant, STEADY, self._steady(self._warmed(variant)))
        for variant in self._wanting(LORA):
            with self._running(variant):
                self._send(variant, LORA, {"seconds": self._task.lora_change(self._warmed(variant))})

    def profile(self) -> None:
        for variant in self._wanting(KERNELS):
            with self._running(variant):
                made = self._made[variant] if self._has_chosen else self._warmed(variant)
                self._profilers[variant] = self._task.profile(made)

    def read_profiles(self) -> None:
        """The fastest of each variant's, as anything else on the GPU only adds time."""
        for variant, profilers in self._profilers.items():
            with self._running(variant):
                found = [kernel_figures(profiler.key_averages()) for profiler in profilers]
                self._send(variant, KERNELS, min(found, key=lambda figures: figures["seconds"]))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._job.subject.vram and self._job.is_shared:  # what is free then is what the schedule can limit
            memory.unload_all_models()
        gc.collect()  # as ComfyUI does after a prompt. A compiler's garbage holds tensors.
        gc.freeze()  # or a collection of its other objects could add a second to a run
        memory.soft_empty_cache()
        with self._channel.turn() if self._job.is_shared else contextlib.nullcontext():
            yield

    def _wanting(self, part: str) -> list[str]:
        return [variant for variant, parts in self._job.parts.items() if part in parts]

    def _steady(self, made: Any) -> Figures:
        memory.soft_empty_cache()
        meter = VramMeter(sum(model.loaded_size() for model in memory.loaded_models() if model.is_dynamic()))
        seconds = []
        with polling(meter.read) as readings:
            for _ in range(self._job.settings.runs):
                took, output = timed(self._task.run, made)
                seconds.append(took)
        if not output.isfinite().all():
            raise RuntimeError("Its result holds NaN or infinity, so its times mean nothing.")
        return {
            "seconds": statistics.median(seconds),
            "range": [min(seconds), max(seconds)],
            "error": relative_error(_sampled(output), _sampled(self._expected)),
            "peak_vram_bytes": None if self._job.cpu else max(readings),
            "free_vram_bytes": None if self._job.cpu else torch.cuda.mem_get_info()[0],
            **self._task.details(made),
        }

    def _warmed(self, variant: str) -> Any:
        if variant in EXPORTED:
            memory.unload_all_models()  # an engine has weights of its own
        if variant == ACCELERATE and not self._has_chosen:
            forget_choices()  # they were timed on a busy GPU
            self._has_chosen = True
        self._task.run(self._made[variant], is_brief=True)
        return self._made[variant]

    def _choose_attention(self) -> None:
        """With the GPU to itself, and before a compiler has the kernel written into its code."""
        with fastest_exact_attention(self._device):
            pass
        if self._job.is_shared:  # that has loaded the kernels
            forget_choices()
            with self._channel.turn(), fastest_exact_attention(self._device):
                pass

    @contextlib.contextmanager
    def _running(self, variant: str) -> Iterator[None]:
        self._channel.send("variant", variant)
        is_own = variant in (PYTORCH, ACCELERATE)  # Accelerate chooses the kernel itself
        with contextlib.nullcontext() if is_own else fastest_exact_attention(self._device):
            yield

    def _send(self, variant: str, part: str, figures: Figures) -> None:
        self._channel.send("figures", variant, part, figures)


def _sampled(output: torch.Tensor) -> torch.Tensor:
    """Comparing all of a long clip would take longer than making it."""
    return output[:: max(1, len(output) // 5) | 1] if output.ndim == 4 else output


def kernel_figures(kernels: list[Any]) -> Figures:
    """Transfers to and from RAM run beside the kernels."""
    kinds, largest = dict.fromkeys(_KINDS, 0.0), []
    for kernel in sorted(kernels, key=lambda each: -each.self_device_time_total):
        name, seconds = kernel.key, kernel.self_device_time_total / 1e6
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE)), "rest")
        kinds[kind] += seconds
        largest.append(f"{seconds * 1e3:.3f} ms, {kernel.count} launches, {kind}: {name:.200}")
    if not (seconds := sum(kinds[kind] for kind in KERNEL_KINDS)):
        raise RuntimeError("PyTorch's profiler saw no kernel. It needs CUPTI, which this PyTorch may lack.")
    return {"seconds": seconds, **kinds, "largest": largest[:_LISTED_KERNELS]}
