"""One row for each model in the support table of docs/models.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from . import prompt

# An odd number of latent cells each way, at 8 pixels a cell and at 16.
WIDTH, HEIGHT = 152, 120


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(9))


def empty_latent(model, frames=None, rows=1):
    latents = model.get_model_object("latent_format")
    time = (frames or 1,) if latents.latent_dimensions == 3 else ()
    step = latents.spacial_downscale_ratio
    return torch.zeros(rows, latents.latent_channels, *time, HEIGHT // step, WIDTH // step)


def prompts(model, tokens=40, **values):
    return {"positive": prompt(model, 1, tokens, **values), "negative": prompt(model, 2, tokens, **values)}


def still(tokens=40, **values):
    return lambda model: {"latent": {"samples": empty_latent(model)}, **prompts(model, tokens, **values)}


def image_given(model):
    latent = empty_latent(model)
    mask = (noise(1, 1, HEIGHT, WIDTH) > 0).float()
    return {
        "latent": {"samples": latent},
        **prompts(model, concat_latent_image=noise(*latent.shape) * 4, concat_mask=mask),
    }


def svd_clip(frames):
    def inputs(model):
        latent = empty_latent(model, rows=frames)
        return {"latent": {"samples": latent}, **prompts(model, 1, concat_latent_image=noise(1, *latent.shape[1:]))}

    return inputs


def wan_clip(first_frame=False, clip_vision=False):
    def inputs(model):
        latent, values = empty_latent(model, frames=3), {}
        if first_frame:
            mask = torch.ones(1, 1, *latent.shape[2:]).index_fill(2, torch.tensor(0), 0)
            values.update(concat_latent_image=noise(*latent.shape), concat_mask=mask)
        if clip_vision:
            values["clip_vision_output"] = SimpleNamespace(penultimate_hidden_states=noise(1, 257, 1280))
        return {"latent": {"samples": latent}, **prompts(model, **values)}

    return inputs


def wan_clip_with_a_kept_frame(model):
    latent = noise(*empty_latent(model, frames=3).shape)
    mask = torch.ones(1, 1, *latent.shape[2:]).index_fill(2, torch.tensor(0), 0)
    return {"latent": {"samples": latent, "noise_mask": mask}, **prompts(model)}


@dataclass(frozen=True)
class Case:
    title: str
    kind: str
    inputs: Callable = field(default_factory=still)
    frames: int = 1
    quick: bool = False  # one for each architecture
    suffix: str = ""
    settings: dict = field(default_factory=dict)

    @property
    def id(self):
        return self.kind + self.suffix

    @property
    def export(self):
        return {"width": WIDTH, "height": HEIGHT, "frames": self.frames, **self.settings}


REFERENCES = [noise(1, 16, 15, 12) * 8, noise(1, 16, 8, 8) * 8]
STILL_REFERENCES = [reference[:, :, None] for reference in REFERENCES]
ONE_CLIP = {"batch_size": 1}
CASES = [
    Case("SD1.5", "sd15", quick=True),
    Case("SD1.5 inpaint", "sd15_inpaint", image_given),
    Case("SD1.5 instruct-pix2pix", "sd15_pix2pix", image_given),
    Case("SD2.x", "sd2"),
    Case("SDXL", "sdxl"),
    Case("SDXL v-prediction", "sdxl_v"),
    Case("SDXL EDM (Playground 2.5)", "sdxl_edm"),
    Case("SDXL refiner", "sdxl_refiner"),
    Case("SSD-1B", "ssd1b"),
    Case("SVD", "svd", svd_clip(14), frames=14, quick=True, settings=ONE_CLIP),
    Case("SVD-XT", "svd", svd_clip(25), frames=25, suffix="_xt"),
    Case("SD3, without T5", "sd3", still(77)),
    Case("SD3, with T5", "sd3", still(154), suffix="_t5"),
    Case("SD3.5 Medium", "sd35_medium", still(154), quick=True),
    Case("SD3.5 Large", "sd35_large", still(154)),
    Case("AuraFlow", "auraflow", quick=True),
    Case("Flux dev", "flux", quick=True),
    Case("Flux schnell", "flux_schnell"),
    Case("Flux Fill", "flux_fill", image_given),
    Case("Flux Kontext", "flux", still(reference_latents=REFERENCES), suffix="_kontext"),
    Case("Flux.2 and Klein", "flux2", quick=True),
    Case("Flux.2 with references", "flux2", still(reference_latents=[noise(1, 128, 7, 6) * 8]), suffix="_edit"),
    Case("Anima", "anima", quick=True),
    Case("Wan 2.1 and 2.2 text-to-video", "wan", wan_clip(), frames=9),
    Case("Wan 2.1 image-to-video", "wan21_i2v", wan_clip(True, True), frames=9, quick=True, settings=ONE_CLIP),
    Case(
        "Wan 2.1 image-to-video, without CLIP vision",
        "wan21_i2v",
        wan_clip(True),
        9,
        suffix="_no_clip",
        settings=ONE_CLIP,
    ),
    Case("Wan 2.2 image-to-video", "wan22_i2v", wan_clip(True, True), frames=9),
    Case("Wan 2.2 5B text-to-video", "wan22_5b", wan_clip(), frames=9),
    Case("Wan 2.2 5B image-to-video", "wan22_5b", wan_clip_with_a_kept_frame, frames=9, suffix="_i2v"),
    Case("Qwen-Image", "qwen_image"),
    Case("Qwen-Image-Edit", "qwen_image", still(reference_latents=STILL_REFERENCES), suffix="_edit"),
    Case("Qwen-Image-Edit 2511", "qwen_edit_2511", still(reference_latents=STILL_REFERENCES), quick=True),
    Case("Z-Image", "z_image", quick=True),
]
BY_ID = {case.id: case for case in CASES}
