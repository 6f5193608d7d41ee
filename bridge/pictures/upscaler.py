"""What AnvilAccelerateUpscaler does: a copy of the network runs on engines, in 16 bits if the picture stays."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from spandrel import ImageModelDescriptor

from ...arch.units import upscaler_units
from ...arch.upscalers import converted, has_windows
from ...runtime.backends.choice import AUTO
from ...runtime.errors import AnvilError
from ..accelerate.accelerator import PYTORCH, backend_beside_weights, stops_at
from ..accelerate.compiler import explained
from ..accelerate.network import NOT_FINITE, Engines
from ..accelerate.unit import stopped
from ..feedback import announce
from ..settings import engine_dtype

_LEVEL, _STRAY_SHARE = 1 / 255, 1e-3
_RICHER = 2  # times the contrast of the picture that was checked. A flat one proves little.
_TITLE = "the upscaler"


def accelerate_upscaler(model: Any, backend: str = AUTO, on_unsupported: str = PYTORCH, precision: str = AUTO) -> Any:
    model = model.original if isinstance(model, Upscaler) else model
    if type(model) is not ImageModelDescriptor or not hasattr(model, "patcher") or model.patcher.patches:
        announce("This upscaler is not as Load Upscale Model gives it, so it passes through unchanged.")
        return model
    opened = backend_beside_weights(model.patcher, backend)
    engines = Engines(opened, stops_at(on_unsupported), static=has_windows(model.model), whole=True)
    dtypes = [engine_dtype(torch.float16, precision, engines.backend), torch.float32]
    if not hasattr(comfy.utils.tiled_scale, "blends_on_the_gpu"):
        comfy.utils.tiled_scale = _blending_on_the_gpu(comfy.utils.tiled_scale)
    return Upscaler(model, engines, list(dict.fromkeys(dtypes)), insists=precision != AUTO)


class Upscaler(ImageModelDescriptor):  # type: ignore[type-arg]
    """Each of `dtypes` serves until a picture fails the check. After the last, the original network does."""

    patcher: Any
    _units: list[torch.nn.Module]
    _checked_contrast: float
    _first_tile: torch.Size

    def __init__(self, original: Any, engines: Engines, dtypes: list[torch.dtype], insists: bool = False) -> None:
        self.__dict__.update(vars(original))
        self.original, self.engines, self._dtypes, self._insists = original, engines, dtypes, insists
        self._tile: Callable[[torch.Tensor], torch.Tensor] | None = None  # during a picture
        self._failure = ""
        self._convert()

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if self._tile is not None:
            return self._tile(image)
        with self.engines.reporting():
            return self.picture(image, lambda: self(image))

    def picture(self, image: torch.Tensor, upscale: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`upscale` calls this model on the tiles of `image`."""
        contrast, expected = float(image.float().std(dim=(-2, -1)).mean()), None
        while self._dtypes:
            is_checked = contrast <= _RICHER * self._checked_contrast or (self._insists and self.dtype.itemsize == 2)
            if expected is None and not is_checked:
                self.engines.report.announce("Checking the upscaler against ComfyUI's own picture.")
                expected = self._in_pytorch(upscale)
            try:
                with self.engines.running(self._units):
                    result = self._with(self._converted_tile, upscale)
                fault = _fault(result, expected) if image.isfinite().all() else ""
            except Exception as error:  # a network that we have never seen can fail in any way in 16 bits
                if isinstance(error, AnvilError) or comfy.model_management.is_oom(error):
                    raise  # ComfyUI's node answers the second with smaller tiles
                fault = explained(error)
            if not fault:
                if self.engines.stops and not self.engines.report.share:
                    raise stopped(f"Nothing ran on engines. {self.engines.report.reasons()}")
                self._checked_contrast = self._checked_contrast if expected is None else contrast
                return result
            if len(self._dtypes) > 1:
                self.engines.status.note(f"It computes in fp32, as fp16 does not suit this model. {fault}")
                self.engines.report.counts.clear()
            else:
                self.engines.give_up(_TITLE, fault)
            self._dtypes, self._failure = self._dtypes[1:], fault
            self._convert()
            comfy.model_management.load_models_gpu([self.patcher], force_full_load=True)
        self.engines.report.in_pytorch(_TITLE, self._failure)
        return self._with(self.original, upscale) if expected is None else expected

    def _convert(self) -> None:
        self._checked_contrast, own = -math.inf, self.original.patcher
        if not self._dtypes:
            self._model, self.patcher = self.original.model, own
            return
        # Some networks reshape in a way that needs the usual layout, so the last attempt keeps it.
        self._layout = torch.channels_last if self._dtypes[0].itemsize == 2 else torch.contiguous_format
        self._model = converted(self.original.model, self._dtypes[0])
        self._units = upscaler_units(self._model)
        holder = torch.nn.Sequential(self._model)  # without the original's marks of where ComfyUI has loaded it
        self.patcher = comfy.model_patcher.ModelPatcher(holder, own.load_device, own.offload_device)

    def _converted_tile(self, tile: torch.Tensor) -> torch.Tensor:
        self._first_tile = self._first_tile or tile.shape
        self.engines.is_paused = self.engines.static and tile.shape != self._first_tile
        if self.engines.is_paused:
            self.engines.status.note("Edge tiles run in PyTorch, as this model needs engines for each size.")
        return super().__call__(tile.to(self.dtype, memory_format=self._layout)).to(tile.dtype)

    def _in_pytorch(self, upscale: Callable[[], torch.Tensor]) -> torch.Tensor:
        comfy.model_management.load_models_gpu([self.original.patcher, self.patcher], force_full_load=True)
        return self._with(self.original, upscale)

    def _with(self, tile: Callable[[torch.Tensor], torch.Tensor], upscale: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._tile, self._first_tile = tile, torch.Size()
        try:
            return upscale()
        finally:
            self._tile = None


def _fault(result: torch.Tensor, expected: torch.Tensor | None) -> str:
    if not result.sum().isfinite():
        return NOT_FINITE
    strays = 0 if expected is None else int((result - expected).abs_().gt_(_LEVEL).count_nonzero()) / result.numel()
    return f"{strays:.1%} of the picture was over 1/255 from ComfyUI's." if strays > _STRAY_SHARE else ""


def _blending_on_the_gpu(tiled_scale: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """ComfyUI blends tiles on the CPU, which takes longer than the engines do. Other models' calls stay as they are."""
    signature = inspect.signature(tiled_scale)

    @functools.wraps(tiled_scale)
    def scale(samples: torch.Tensor, function: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        known = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
        model = next((each for each in (function, *known) if isinstance(each, Upscaler)), None)
        if model is None or not len(samples):
            return tiled_scale(samples, function, *args, **kwargs)
        call = signature.bind(samples, function, *args, **kwargs)
        call.apply_defaults()
        given, device = call.arguments, model.patcher.load_device
        shape = (given["out_channels"], *(round(side * given["upscale_amount"]) for side in samples.shape[2:]))
        output = torch.empty(len(samples), *shape, device=given["output_device"])
        # The picture and its weights, and for a check two more, in under half of what is free.
        if 8 * output[0].nbytes < comfy.model_management.get_free_memory(device):
            given["output_device"] = device
        with model.engines.reporting():
            for image, target in zip(samples.split(1), output.split(1), strict=True):
                target.copy_(model.picture(image, functools.partial(tiled_scale, **{**given, "samples": image})))
        return output

    scale.blends_on_the_gpu = True  # type: ignore[attr-defined]
    return scale
