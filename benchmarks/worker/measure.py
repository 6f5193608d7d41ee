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
from ..subjects import ACCELERATE, COLD, EXPORTED, KERNEL_KINDS, KERNELS, LORA, PYTORCH, STEADY, WARM, Job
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
        if worker.wanting(STEADY, LORA):
            with worker.alone():
                worker.time()
        # Last, as a profiler slows its process from then on.
        if worker.wanting(KERNELS):
            worker.profile()


class _Worker:
    def __init__(self, job: Job, channel: Channel) -> None:
        self._job, self._channel, self._device = job, channel, memory.get_torch_device()
        self._made: dict[str, Any] = {}  # all are kept, as dropping a clone can unpin the weights that they share
        self._task = TASKS[job.subject.task](job)
        self._has_chosen = not job.is_shared

    def wanting(self, *parts: str) -> list[str]:
        return [variant for variant, wanted in self._job.parts.items() if set(parts) & set(wanted)]

    def get_ready(self) -> None:
        self._choose_attention()
        self._made[PYTORCH] = self._task.variant(PYTORCH)
        self._expected = self._task.run(self._made[PYTORCH])
        for variant in self._job.parts:
            with self._running(variant):
                making, self._made[variant] = timed(self._task.variant, variant)
                running, _ = timed(self._task.run, self._made[variant], is_brief=True)
            Path(self._job.folder, variant).touch()  # its caches are filled
            for part in {COLD, WARM}.intersection(self._job.parts[variant]):
                self._send(variant, part, {"seconds": making + running, "machine_was_busy": self._job.is_shared})

    def time(self) -> None:
        meter = VramMeter(sum(model.loaded_size() for model in memory.loaded_models() if model.is_dynamic()))
        for variant in self.wanting(STEADY):
            with self._running(variant):
                self._send(variant, STEADY, self._steady(self._warmed(variant), meter))
        for variant in self.wanting(LORA):
            with self._running(variant):
                self._send(variant, LORA, {"seconds": self._task.lora_change(self._warmed(variant))})

    def profile(self) -> None:
        with _profiler():  # the first takes seconds to start
            timed(torch.ones, 1, device=self._device)
        profiles = {}
        with self.alone():
            for variant in self.wanting(KERNELS):
                with self._running(variant):
                    made = self._made[variant] if self._has_chosen else self._warmed(variant)
                    profiles[variant] = (profiler := _profiler()), self._task.profile(made, profiler)
        for variant, (profiler, repeats) in profiles.items():
            with self._running(variant):
                kernels = [(each.key, each.count, each.self_device_time_total) for each in profiler.key_averages()]
                self._send(variant, KERNELS, kernel_figures(kernels, repeats))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._job.subject.vram and self._job.is_shared:  # what is free then is what the schedule can limit
            memory.unload_all_models()
        memory.soft_empty_cache()
        gc.freeze()  # or a collection of the compilers' objects could add a second to a run
        with self._channel.turn() if self._job.is_shared else contextlib.nullcontext():
            yield

    def _steady(self, made: Any, meter: VramMeter) -> Figures:
        memory.soft_empty_cache()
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


def _profiler() -> Any:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def kernel_figures(kernels: list[tuple[str, int, float]], repeats: int) -> Figures:
    """From each kernel's name, launches and microseconds. Transfers to and from RAM run beside the kernels."""
    kinds, largest = dict.fromkeys(_KINDS, 0.0), []
    for name, count, microseconds in sorted(kernels, key=lambda kernel: -kernel[2]):
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE)), "rest")
        kinds[kind] += microseconds / 1e6 / repeats
        largest.append(f"{microseconds / 1e3 / repeats:.3f} ms, {count / repeats:g} launches, {kind}: {name:.200}")
    if not (seconds := sum(kinds[kind] for kind in KERNEL_KINDS)):
        raise RuntimeError("PyTorch's profiler saw no kernel. It needs CUPTI, which this PyTorch may lack.")
    return {"seconds": seconds, **kinds, "largest": largest[:_LISTED_KERNELS]}
