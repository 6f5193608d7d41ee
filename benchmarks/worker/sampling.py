"""A KSampler, with Euler and random prompts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management as memory
import comfy.sd
import torch
from comfy.nested_tensor import NestedTensor

from ..random_weights import attention_and_feed_forward, random_lora
from ..stand_ins import random_conditioning
from ..subjects import ACCELERATE, COMPILE, COMPILE_BLOCKS, COMPILE_GRAPH, EXPORTED, LOAD_RANGE, Job
from . import weights
from .task import FEW_STEPS, Task, new_profiler, node, timed

_LORA_RANK = 32


class Sampling(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        subject = job.subject
        self._model = comfy.sd.load_diffusion_model(job.checkpoint) if job.checkpoint else weights.random_model(subject)
        if subject.lora:
            self._model = self._with_lora(self._model, 0, subject.lora)
        self._prompts, self._latent = self._random_prompts(), self._empty_latent()
        self._calls: list[Callable[[], float]] = []  # their seconds, once the GPU has finished
        self._steps, self._profilers = 0, dict[int, Any]()  # by the steps before the one that each sees
        self._patched: list[Any] = []

    def variant(self, name: str) -> Any:
        model, settings = self._model, self.settings
        if name == ACCELERATE:
            chosen = {**self.for_nodes, "precision": settings.precision, "shapes": settings.shapes}
            model = node("AnvilAccelerate", model=model, **chosen)
        elif name in EXPORTED:
            model = node("AnvilLoad", engine_name=self._exported(name == LOAD_RANGE))
        elif name in (COMPILE, COMPILE_BLOCKS, COMPILE_GRAPH):
            from .peers import in_cuda_graph, with_compiled_blocks  # it imports the compiler

            if name == COMPILE_BLOCKS:
                model = with_compiled_blocks(model)
            else:
                model = node("TorchCompileModel", model=model, backend="inductor")
            model = in_cuda_graph(model) if name == COMPILE_GRAPH else model
        model = model.clone()
        model.set_model_unet_function_wrapper(self._timed_call)
        model.set_model_sampler_post_cfg_function(self._end_step)
        return model

    def run(self, made: Any, is_brief: bool = False) -> torch.Tensor:
        samples = self.sample(made, FEW_STEPS if is_brief else self.settings.steps)["samples"]
        return torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])

    def sample(self, model: Any, steps: int, latent: Any = None, denoise: float = 1.0) -> Any:
        self._calls, self._steps = [], 0
        inputs = {"positive": self._prompts[0], "negative": self._prompts[1], "latent_image": latent or self._latent}
        method = {"sampler_name": "euler", "scheduler": "simple", "cfg": self.subject.cfg, "denoise": denoise}
        return node("KSampler", model=model, seed=0, steps=steps, **inputs, **method)

    def profile(self, made: Any) -> list[Any]:
        """Whole steps, as a ControlNet runs outside the model's call."""
        self._profilers = {FEW_STEPS + index: new_profiler() for index in range(self.settings.calls)}
        self.sample(made, FEW_STEPS + self.settings.calls)
        profilers, self._profilers = self._profilers, {}
        return list(profilers.values())

    def details(self, made: Any) -> dict[str, Any]:
        """Where ComfyUI runs a step's rows apart, they count as one call."""
        seconds = statistics.median(call() for call in self._calls) * len(self._calls) / self._steps
        return {"call_seconds": None if self.subject.controlnet else seconds, **super().details(made)}

    def lora_change(self, made: Any) -> float:
        """What a sampler takes longer when the one before it had another LoRA."""
        self._patched += (self._with_lora(made, seed, 1.0) for seed in (1, 2))
        first, second = self._patched[-2:]
        _, changed, same = (timed(self.run, each, is_brief=True)[0] for each in (first, second, second))
        return changed - same

    def _with_lora(self, model: Any, seed: int, strength: float) -> Any:
        shapes = {name: each.shape for name, each in self._model.model.diffusion_model.named_parameters()}
        lora = random_lora(shapes, attention_and_feed_forward(shapes), _LORA_RANK, seed)
        return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]

    def _timed_call(self, apply_model: Any, call: dict[str, Any]) -> torch.Tensor:
        """On the GPU's own clock, so that the sampler never waits for the measurement."""
        start = self._now()
        output = apply_model(call["input"], call["timestep"], **call["c"])
        end = self._now()
        self._calls.append(lambda: end - start if self.job.cpu else start.elapsed_time(end) / 1e3)
        return output

    def _now(self) -> Any:
        if self.job.cpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _end_step(self, step: dict[str, Any]) -> torch.Tensor:
        if self._profilers:
            memory.synchronize()
        if self._steps in self._profilers:
            self._profilers[self._steps].stop()
        self._steps += 1
        if self._steps in self._profilers:
            self._profilers[self._steps].start()
        return step["denoised"]

    def _exported(self, is_ranged: bool) -> str:
        subject, rows = self.subject, self.subject.batch * (1 if self.subject.cfg == 1 else 2)
        sizes = {"width": subject.width, "height": subject.height, "batch_size": rows}
        if is_ranged:
            ends = {"min": 1, "max": 3}
            sizes |= {f"{end}_{name}": -(-size * n // 2) for name, size in sizes.items() for end, n in ends.items()}
        sizes.update(frames=subject.frames, max_prompt_tokens=max(subject.tokens, 1024))
        chosen = {"backend": self.settings.backend, "precision": self.settings.precision}
        return str(node("AnvilExport", model=self._model, filename_prefix="anvil", **sizes, **chosen)[1])

    def _random_prompts(self) -> list[Any]:
        subject = self.subject
        prompts = [random_conditioning(self._model, seed, subject.tokens) for seed in (1, 2)]
        for ((_, extras),) in prompts:
            # bf16 rounds 1000 times Flux's usual 3.5, and Inductor skips that, which would hide every other error.
            extras.update(guidance=4.0, frame_rate=25.0, minimax_token_tags=torch.ones(subject.tokens).long())
        if not subject.controlnet:
            return prompts
        hint = node("EmptyImage", width=subject.width, height=subject.height, color=0x808080)
        inputs = {"positive": prompts[0], "negative": prompts[1], "control_net": weights.random_controlnet(subject)}
        span = {"strength": 0.5, "start_percent": 0.0, "end_percent": 1.0}
        return list(node("ControlNetApplyAdvanced", image=hint, **inputs, **span))

    def _empty_latent(self) -> Any:
        width, height, frames, batch = (getattr(self.subject, name) for name in ("width", "height", "frames", "batch"))
        network = type(self._model.model).__name__
        if network == "MiniMaxH3":
            return node("EmptyMiniMaxH3LatentAV", width=width, height=height, length=frames)
        if network == "LTXAV":
            video = torch.zeros(batch, 128, (frames - 1) // 8 + 1, height // 32, width // 32)
            return {"samples": NestedTensor([video, torch.zeros(batch, 8, frames, 16)])}
        if frames > 1:
            return node("EmptyHunyuanLatentVideo", width=width, height=height, length=frames, batch_size=batch)
        return node("EmptyLatentImage", width=width, height=height, batch_size=batch)
