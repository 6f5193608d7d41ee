"""Runs one tile's frames through a VAE's engines, a chunk at a time."""

from collections.abc import Callable, Iterator, Mapping

import torch

from ..engine import Backend, Engine, Plan
from ..errors import BackendError
from .layout import (
    ENCODER,
    FRAMES_PER_LATENT,
    HEAD,
    INPUT,
    ONE_PASS,
    ONE_PASS_TENSORS,
    OUTPUT,
    PAST,
    PRESENT,
    STEP,
    STILL,
    WHOLE,
    VaeLayout,
    frames_for,
    latents_for,
)

Prepare = Callable[[torch.Tensor], torch.Tensor]  # applied to each chunk of the input, once it is on the device
_WARM_UP_LATENTS = 2  # of each later window, whose first latent the VAE would take for a single frame


class VaeRunner:
    def __init__(
        self, layout: VaeLayout, plans: Mapping[str, Plan], backend: Backend, key: str, latent_scale: float
    ) -> None:
        self.layout, self._latent_scale, self._device = layout, latent_scale, backend.device
        self._engines: dict[str, Engine] = {}
        try:
            for name, plan in plans.items():
                self._engines[name] = backend.load(plan, key)
            if layout.mode == ONE_PASS:
                self._require_contract()
        except BaseException:
            self.close()
            raise

    def __call__(self, frames: torch.Tensor, prepare: Prepare = lambda chunk: chunk) -> Iterator[torch.Tensor]:
        """Frames x channels x height x width, from any device. The chunks of the result come in order."""
        encodes = self.layout.direction == ENCODER
        if encodes:
            frames = frames[: frames_for(latents_for(len(frames)))]

        def upload(chunk: torch.Tensor) -> torch.Tensor:
            if chunk.is_cpu and self._device.type == "cuda":
                # An ordinary copy would wait for the step before it.
                chunk = torch.empty_like(chunk, pin_memory=True).copy_(chunk).to(self._device, non_blocking=True)
            chunk = prepare(chunk.to(self._device))
            return chunk if encodes else chunk / self._latent_scale

        run = {STILL: self._still, ONE_PASS: self._in_windows}.get(self.layout.mode, self._streamed)
        for chunk in run(frames, upload):
            yield chunk.float() * self._latent_scale if encodes else chunk

    def release(self) -> None:
        for engine in self._engines.values():
            engine.save_kernels()

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()

    def _run(self, engine: str, inputs: Mapping[str, torch.Tensor], output: str = OUTPUT) -> dict[str, torch.Tensor]:
        results = self._engines[engine].run(inputs)
        if output not in results:
            raise BackendError(
                f"The {self.layout} gives {list(results)!r:.200}, not '{output}'. Make it again with AnvilExportVAE."
            )
        return results

    def _still(self, frames: torch.Tensor, upload: Prepare) -> Iterator[torch.Tensor]:
        yield self._run(WHOLE, {INPUT: upload(frames)})[OUTPUT]

    def _streamed(self, frames: torch.Tensor, upload: Prepare) -> Iterator[torch.Tensor]:
        count = FRAMES_PER_LATENT if self.layout.direction == ENCODER else 1
        results = self._run(HEAD, {INPUT: upload(frames[:1])})
        yield results.pop(OUTPUT)
        for start in range(1, len(frames), count):
            inputs = {PAST + name.removeprefix(PRESENT): cache for name, cache in results.items()}
            results = self._run(STEP, {INPUT: upload(frames[start : start + count]), **inputs})
            del inputs  # or a third set of caches would be alive during the next step
            yield results.pop(OUTPUT)

    def _in_windows(self, frames: torch.Tensor, upload: Prepare) -> Iterator[torch.Tensor]:
        """A short clip is padded and cropped, which is exact. In a long one, each window starts without history."""
        encodes = self.layout.direction == ENCODER
        input_name, output_name = ONE_PASS_TENSORS[self.layout.direction]
        window = latents_for(self.layout.frames)
        total = latents_for(len(frames)) if encodes else len(frames)
        done = 0
        while done < total:
            start = max(done - min(_WARM_UP_LATENTS, window - 1), 0)
            end = min(start + window, total)
            first, length = (start * FRAMES_PER_LATENT, self.layout.frames) if encodes else (start, window)
            clip = upload(frames[torch.arange(first, first + length).clamp(max=len(frames) - 1)])
            output = self._run(WHOLE, {input_name: clip.movedim(0, 1)[None]}, output_name)[output_name][0].movedim(0, 1)
            if encodes:  # the other half is the variance
                yield output[done - start : end - start, : output.shape[1] // 2]
            else:
                yield output[frames_for(done - start) if done > start else 0 : frames_for(end - start)]
            done = end

    def _require_contract(self) -> None:
        layout = self.layout
        side = layout.tile // layout.pixels_per_input
        channels, count = (3, layout.frames) if layout.direction == ENCODER else (16, latents_for(layout.frames))
        expected = {ONE_PASS_TENSORS[layout.direction][0]: [1, channels, count, side, side]}
        found = {name: list(shapes.max) for name, shapes in self._engines[WHOLE].input_shapes.items()}
        if found != expected:
            raise BackendError(
                f"The plan takes {found!r:.200}, but a SeedVR2 {layout} takes {expected}. "
                "Give the file its original name back, or make it again with AnvilExportVAE."
            )
