"""The rest of a prompt: upscalers, frame interpolation, VAEs, and two whole workflows."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.memory_management
import comfy.model_management as memory
import comfy.sd
import folder_paths
import torch
from comfy.ldm.common_dit import pad_to_patch_size

from ...arch.units import interpolator_units
from ..image_weights import random_interpolator, random_upscaler
from ..random_weights import Weights, save
from ..subjects import ACCELERATE, COMPILE_BLOCKS, SAMPLER, WORKFLOWS, Job
from ..vae_weights import narrow_vaes, random_vae, vae_metadata
from .sampling import Sampling
from .task import FEW_STEPS, Task, node

_FILE = "random.safetensors"
_FEW_FRAMES = 13  # a VAE's first chunks differ from the later ones
_TILE_STRIDE = 480  # of ImageUpscaleWithModel
_HIRES_SCALE, _HIRES_DENOISE, _CLIP_STEPS, _FRAME_RATE = 1.5, 0.5, 4, 32.0


class Upscale(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        weights = _drawn(random_upscaler, "esrgan", job)
        self._model = node("UpscaleModelLoader", model_name=_saved(weights, "upscale_models"))
        self._image = _pictures(job, 1)

    def variant(self, name: str) -> Any:
        if name == ACCELERATE:
            return node("AnvilAccelerateUpscaler", upscale_model=self._model, **self.for_nodes)
        if name == COMPILE_BLOCKS:
            from .peers import compiled_upscaler

            return compiled_upscaler(node("UpscaleModelLoader", model_name=_FILE))
        return self._model

    def run(self, made: Any, is_brief: bool = False, image: Any = None) -> torch.Tensor:
        image = self._image if image is None else image
        if is_brief:  # one tile of each size
            height, width = (side % _TILE_STRIDE + _TILE_STRIDE for side in image.shape[1:3])
            image = image[:, :height, :width]
        return node("ImageUpscaleWithModel", upscale_model=made, image=image)

    def engines(self, made: Any) -> Any:
        return getattr(made, "engines", None)


class Interpolate(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        weights = _drawn(random_interpolator, "rife", job)
        self._model = node("FrameInterpolationModelLoader", model_name=_saved(weights, "frame_interpolation"))
        self._images = _pictures(job, job.subject.frames)

    def variant(self, name: str) -> Any:
        if name == ACCELERATE:
            return node("AnvilAccelerateInterpolator", interp_model=self._model, **self.for_nodes)
        return self._model

    def run(self, made: Any, is_brief: bool = False, images: Any = None) -> torch.Tensor:
        images = self._images if images is None else images
        return node("FrameInterpolate", interp_model=made, images=images[:3] if is_brief else images, multiplier=2)


class InterpolatorNetwork(Interpolate):
    """The node's calls of the network, on two frames that are in VRAM already."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        frames = self._images[:2].movedim(-1, 1).to(self._model.load_device, self._model.model_dtype())
        self._frames = pad_to_patch_size(frames, [self._model.model.pad_align] * 2, "reflect").split(1)

    def run(self, made: Any, is_brief: bool = False, images: Any = None) -> torch.Tensor:
        if made not in memory.loaded_models():
            memory.load_models_gpu([made])
        (first, second), timestep = self._frames, torch.full_like(self._frames[0][:, :1], 0.5)
        made.model._build_warp_grids(*first.shape[2:], first.device)
        with contextlib.ExitStack() as stack:
            if engines := made.get_attachment("anvil"):
                stack.enter_context(engines.reporting())
                stack.enter_context(engines.running(interpolator_units(made.model), self._images.shape[1:3]))
            features = {"img0": made.model.extract_features(first)}
            for _ in range(self.subject.frames - 1):
                features["img1"] = made.model.extract_features(second)
                middle = made.model(first, second, timestep=timestep, cache=features)
        return middle


class Decode(Task):
    _half = "decoder"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        subject = job.subject
        kind = "sd" if subject.is_unet else subject.kind
        with narrow_vaes() if subject.narrow else contextlib.nullcontext():
            weights, metadata = _drawn(random_vae, kind, job), vae_metadata(kind, not subject.narrow)
            self._vae = vae = comfy.sd.VAE(sd=weights, metadata=metadata)
        latents = [vae.downscale_ratio[0](subject.frames)] if vae.latent_dim == 3 else []
        sides = (side // vae.spacial_compression_decode() for side in (subject.height, subject.width))
        shape = (1, vae.latent_channels, *latents, *sides)
        self._latent = torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def variant(self, name: str) -> Any:
        if name == ACCELERATE:
            return node("AnvilAccelerateVAE", vae=self._vae, backend=self.settings.backend)
        return self._vae

    def run(self, made: Any, is_brief: bool = False, latent: Any = None) -> torch.Tensor:
        latent = self._latent if latent is None else latent
        if is_brief and self.subject.kind in ("wan", "seedvr2"):  # the others' chunks depend on the clip's length
            latent = latent[:, :, : _FEW_FRAMES // 4 + 1]
        return node("VAEDecode", vae=made, samples={"samples": latent})

    def engines(self, made: Any) -> Any:
        return getattr(made, "anvil_routes", {}).get(self._half)


class Encode(Decode):
    _half = "encoder"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pixels = _pictures(job, job.subject.frames)

    def run(self, made: Any, is_brief: bool = False, latent: Any = None) -> torch.Tensor:
        return node("VAEEncode", vae=made, pixels=self._pixels[:_FEW_FRAMES] if is_brief else self._pixels)["samples"]


class _Workflow(Task):
    """From the encoded prompt to the saved file, with its models loaded."""

    def __init__(self, job: Job, last: Any) -> None:
        super().__init__(job)
        self._stages = self._sampling, self._decode, self._last = Sampling(job), Decode(job), last(job)

    def variant(self, name: str) -> Any:
        return [stage.variant(name) for stage in self._stages]

    def details(self, made: Any) -> dict[str, Any]:
        """Of the stage with the least on engines."""
        return min(map(Task.details, self._stages, made), key=lambda figures: figures.get("share", 1))


class PictureWorkflow(_Workflow):
    def __init__(self, job: Job) -> None:
        super().__init__(job, Upscale)

    def run(self, made: Any, is_brief: bool = False) -> torch.Tensor:
        (model, vae, upscaler), steps = made, self.settings.steps
        latent = self._sampling.sample(model, FEW_STEPS if is_brief else steps)
        latent = node("LatentUpscaleBy", samples=latent, upscale_method="nearest-exact", scale_by=_HIRES_SCALE)
        latent = self._sampling.sample(model, FEW_STEPS if is_brief else -(-steps // 2), latent, _HIRES_DENOISE)
        image = self._last.run(upscaler, is_brief, self._decode.run(vae, is_brief, latent["samples"]))
        if not is_brief:
            node("SaveImage", images=image)
        return image


class ClipWorkflow(_Workflow):
    def __init__(self, job: Job) -> None:
        super().__init__(job, Interpolate)

    def run(self, made: Any, is_brief: bool = False) -> torch.Tensor:
        model, vae, interpolator = made
        latent = self._sampling.sample(model, 1 if is_brief else _CLIP_STEPS)
        images = self._last.run(interpolator, is_brief, self._decode.run(vae, is_brief, latent["samples"]))
        if not is_brief:
            node("CreateVideo", images=images, fps=_FRAME_RATE).save_to(str(Path(self.job.folder, "clip.mp4")))
        return images


def _drawn(draw: Callable[..., Weights], kind: str, job: Job) -> Weights:
    # Under dynamic VRAM, ComfyUI makes layers without their weights.
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):
        return draw(kind, full_size=not job.subject.narrow)


def _saved(weights: Weights, folder: str) -> str:
    return save(weights, Path(folder_paths.get_folder_paths(folder)[0], _FILE)).name


def _pictures(job: Job, frames: int) -> torch.Tensor:
    """Smooth noise, which moves by a pixel from frame to frame."""
    height, width = job.subject.height, job.subject.width
    coarse = torch.rand(1, 3, height // 16, width // 16, generator=torch.Generator().manual_seed(0))
    picture = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear").movedim(1, -1)
    return torch.cat([picture.roll(frame, 2) for frame in range(frames)])


TASKS: dict[str, Any] = {
    SAMPLER: Sampling,
    "upscale": Upscale,
    "interpolate": Interpolate,
    "interpolator_network": InterpolatorNetwork,
    "decode": Decode,
    "encode": Encode,
    **dict(zip(WORKFLOWS, (PictureWorkflow, ClipWorkflow), strict=True)),
}
