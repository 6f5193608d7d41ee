"""What AnvilAccelerateUpscaler does: a copy of the network runs on engines, in 16 bits if the picture stays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from spandrel import ImageModelDescriptor

from ...arch.units import upscaler_units, work_of
from ...arch.upscalers import converted
from ...runtime.backends.choice import AUTO
from ...runtime.errors import AnvilError
from ..accelerate.accelerator import PYTORCH, backend_beside_weights, stops_at
from ..accelerate.compiler import explained
from ..accelerate.network import NOT_FINITE, Engines
from ..accelerate.report import WORK
from ..accelerate.unit import require_engines, stopped
from ..feedback import announce
from ..settings import engine_dtype
from .tiles import Tile, blend_on_the_gpu_for

Picture = Callable[[], torch.Tensor]
_STRAY_SHARE, _WORST_LEVELS = 1e-3, 8  # of the values that are over one level of 255 off
_RICHER = 2  # times the contrast of the picture that was checked. A flat one proves little.


def accelerate_upscaler(model: Any, backend: str = AUTO, on_unsupported: str = PYTORCH, precision: str = AUTO) -> Any:
    model = model.original if isinstance(model, Upscaler) else model
    if type(model) is not ImageModelDescriptor or not hasattr(model, "patcher") or model.patcher.patches:
        announce("This upscaler is not as Load Upscale Model gives it, so it passes through unchanged.")
        return model
    opened = backend_beside_weights(model.patcher, backend)
    # With dynamic shapes, ESRGAN's convolutions take three times as long, and window attention minutes to trace.
    engines = Engines(opened, stops_at(on_unsupported), static=True, whole=True)
    dtypes = [engine_dtype(torch.float16, precision, engines.backend), torch.float32]
    blend_on_the_gpu_for(Upscaler)
    return Upscaler(model, engines, list(dict.fromkeys(dtypes)), insists=precision != AUTO)


class Upscaler(ImageModelDescriptor):  # type: ignore[type-arg]
    """Each of `dtypes` serves until a picture fails the check. After the last, the original network does."""

    patcher: Any
    _units: list[torch.nn.Module]
    _checked_contrast: float
    _work: int

    def __init__(self, original: Any, engines: Engines, dtypes: list[torch.dtype], insists: bool = False) -> None:
        self.__dict__.update(vars(original))
        self.original, self.engines, self._dtypes, self._insists = original, engines, dtypes, insists
        self._tile: Tile | None = None  # during a picture
        self._fault = ""  # of the dtype before this one
        self._convert()

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if self._tile is not None:
            return self._tile(image)
        with self.engines.reporting():
            return self.picture(image, *[lambda: self(image)] * 2)

    def to(self, *args: Any, **kwargs: Any) -> "Upscaler":
        """Some nodes move and cast the model themselves. ComfyUI chooses its place, and the check its dtype."""
        devices = (torch.device(each) for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device))
        if any(each.type == self.patcher.load_device.type for each in devices):
            comfy.model_management.load_models_gpu([self.patcher], force_full_load=True)
        return self

    def picture(self, image: torch.Tensor, upscale: Picture, reference: Picture) -> torch.Tensor:
        """Both call this model on the tiles of `image`. The second is ComfyUI's own way."""
        engines, contrast = self.engines, float(image.float().std(dim=(-2, -1)).mean())
        own = functools.cache(lambda: self._in_pytorch(reference))
        while self._dtypes:
            is_known = contrast <= _RICHER * self._checked_contrast or (self._insists and self.dtype.itemsize == 2)
            result, fault = self._on_engines(upscale, None if is_known else own())
            if not fault:
                if engines.stops:
                    require_engines(engines.report)
                if engines.is_paused:
                    engines.status.note("Smaller tiles at the edges run in PyTorch, so that they need no build.")
                if self._fault:
                    engines.status.note(f"It computes in fp32, as fp16 does not suit this model. {self._fault}")
                self._checked_contrast = self._checked_contrast if is_known else max(self._checked_contrast, contrast)
                return result
            engines.report.counts.clear()
            if not own().isfinite().all():  # so the picture is to blame
                engines.report.in_pytorch("this picture", "It has NaN or infinite values in PyTorch too.")
                return own()
            if engines.stops and len(self._dtypes) == 1:
                raise stopped(fault)
            self._dtypes, self._fault = self._dtypes[1:], fault
            self._convert()
            comfy.model_management.load_models_gpu([self.patcher], force_full_load=True)
        engines.report.in_pytorch("the upscaler", self._fault)
        return own()

    def _on_engines(self, upscale: Picture, expected: torch.Tensor | None) -> tuple[Any, str]:
        """The result, and what is wrong with it."""
        try:
            with self.engines.running(self._units):
                result = self._with(self._converted_tile, upscale)
        except Exception as error:  # a network that we have never seen can fail in any way in 16 bits
            if isinstance(error, AnvilError) or comfy.model_management.is_oom(error):
                raise  # ComfyUI's node answers the second with smaller tiles
            return None, explained(error)
        if not result.sum().isfinite():
            return None, NOT_FINITE
        if expected is None:
            return result, ""
        levels = (result - expected).abs_().mul_(255)
        worst, strays = float(levels.max()), int(levels.gt_(1).count_nonzero()) / result.numel()
        fault = f"{strays:.2%} of the picture was over 1/255 from ComfyUI's, by up to {worst:.0f}/255."
        return result, fault if strays > _STRAY_SHARE or worst > _WORST_LEVELS else ""

    def _convert(self) -> None:
        self._checked_contrast, own = -math.inf, self.original.patcher
        if not self._dtypes:
            self._model, self.patcher = self.original.model, own
            return
        # Some networks reshape in a way that needs the usual layout, so the last attempt keeps it.
        self._layout = torch.channels_last if self._dtypes[0].itemsize == 2 else torch.contiguous_format
        self._model = converted(self.original.model, self._dtypes[0])
        self._units = upscaler_units(self._model)
        self._work = sum(map(work_of, self._units))
        holder = torch.nn.Sequential(self._model)  # without the original's marks of where ComfyUI has loaded it
        self.patcher = comfy.model_patcher.ModelPatcher(holder, own.load_device, own.offload_device)

    def _converted_tile(self, tile: torch.Tensor) -> torch.Tensor:
        engines = self.engines
        engines.size = engines.size or tile.shape
        engines.is_paused = tile.shape != engines.size
        if engines.is_paused:
            engines.report.counts[WORK] += self._work * tile.numel() // engines.size.numel()
        return super().__call__(tile.to(self.dtype, copy=True, memory_format=self._layout)).to(tile.dtype)

    def _in_pytorch(self, upscale: Picture) -> torch.Tensor:
        if self._dtypes:
            self.engines.report.announce("Checking the upscaler against ComfyUI's own picture.")
            comfy.model_management.load_models_gpu([self.original.patcher, self.patcher], force_full_load=True)
        # A copy, as RCAN writes to its input.
        return self._with(lambda tile: self.original(tile.to(self.original.dtype, copy=True)).to(tile.dtype), upscale)

    def _with(self, tile: Tile, upscale: Picture) -> torch.Tensor:
        self._tile = tile
        try:
            return upscale()
        finally:
            self._tile = None
