"""Times the denoiser from inside a real sampler, so that each variant gets ComfyUI's own call."""

import functools
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management
import nodes
import torch

Denoise = Callable[[], torch.Tensor]
Readings = dict[str, list[float]]
# Both kinds of CUDA graph are captured within these.
_WARM_UPS = 3


class Probe:
    """Samples one step. Where ComfyUI makes two calls for its rows, their readings are added up."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        links = {"model": "MODEL", "positive": "CONDITIONING", "negative": "CONDITIONING", "latent_image": "LATENT"}
        return {"required": {name: (kind, {}) for name, kind in {**links, "cfg": "FLOAT", "calls": "INT"}.items()}}

    def read(self, model: Any, denoise: Denoise, calls: int) -> Readings:
        raise NotImplementedError

    def execute(
        self, model: Any, positive: Any, negative: Any, latent_image: Any, cfg: float, calls: int
    ) -> dict[str, Any]:
        found: list[Readings] = []
        outputs: dict[int, torch.Tensor] = {}

        def around(apply_model: Any, call: dict[str, Any]) -> torch.Tensor:
            denoise = functools.partial(apply_model, call["input"], call["timestep"], **call["c"])
            for _ in range(_WARM_UPS):
                output = denoise()
            found.append(self.read(model.model, denoise, calls))
            outputs.update(zip(call["cond_or_uncond"], output.cpu().chunk(len(call["cond_or_uncond"])), strict=True))
            return output

        watched = model.clone()
        watched.set_model_unet_function_wrapper(around)
        nodes.common_ksampler(watched, 0, 1, cfg, "euler", "simple", positive, negative, latent_image)
        totals = {name: list(map(sum, zip(*(each[name] for each in found), strict=True))) for name in found[0]}
        denoised = torch.cat([outputs[index] for index in sorted(outputs)])
        return {"ui": {**totals, "calls_per_step": [len(found)]}, "result": ({"samples": denoised},)}


class TimeDenoiser(Probe):
    def read(self, model: Any, denoise: Denoise, calls: int) -> Readings:
        seconds = []
        for _ in range(calls):
            wait_for_gpu()
            started = time.perf_counter()
            denoise()
            wait_for_gpu()
            seconds.append(time.perf_counter() - started)
        return {"seconds": seconds}


def on_gpu() -> bool:
    return bool(comfy.model_management.get_torch_device().type == "cuda")


def wait_for_gpu() -> None:
    if on_gpu():
        torch.cuda.synchronize()
