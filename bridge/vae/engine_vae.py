"""A VAE whose public methods run on engines, or in PyTorch with a notice."""

import logging
from collections.abc import Mapping
from typing import Any

import comfy.sd
import torch

from ...runtime.errors import UnsupportedError
from ...runtime.vae.layout import DECODER, ENCODER
from ...runtime.vae.tiles import require_finite
from ..feedback import log
from ..unsupported import refuse
from .choosing import Chooser
from .clips import run_clip
from .resident import one_at_a_time
from .stills import run_stills
from .unsupported import in_vae

_METHODS = {ENCODER: "encode", DECODER: "decode"}
_TILE_SETTINGS = ("tile_x", "tile_y", "overlap", "tile_t", "overlap_t")


class Route:
    """One direction's way to an engine."""

    def __init__(self, chooser: Chooser) -> None:
        self.chooser = chooser
        self.engine_calls = self.pytorch_calls = 0
        self._logged: set[str] = set()

    def run(self, vae: Any, samples: torch.Tensor, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        direction = self.chooser.direction
        notices: list[str] = []
        try:
            tiles = self._admit(vae, tiled, args, options)
            if self.chooser.source.family.takes_clips:
                result, layout = run_clip(vae, self.chooser, samples, tiles, notices.append)
            else:
                result, layout = run_stills(vae, self.chooser, samples, tiles)
        except self.chooser.left_to_pytorch as error:
            self.pytorch_calls += 1
            self._report(f"The {direction} runs in PyTorch. {error}", logging.WARNING)
        else:
            self.engine_calls += 1
            text = " ".join([f"On the engine: {layout}.", *dict.fromkeys(notices)])
            self._report(text, logging.WARNING if notices else logging.INFO)
            return result
        result = _in_pytorch(vae, direction, samples, tiled, args, options)
        require_finite(result, samples, f"in the {direction}")
        return result

    def _admit(self, vae: Any, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, int] | None:
        """A tiled call's settings."""
        source, known = self.chooser.source.vae, _TILE_SETTINGS if tiled else ()
        given = {**dict(zip((*known, "vae_options"), args, strict=False)), **options}
        found = [f"the option {name}" for name, value in given.items() if name not in known and value]
        if vae.first_stage_model is not source.first_stage_model or vae.device != source.device:
            found.append("a change of network or device after the node (put it before)")
        refuse([*found, *in_vae(vae)])
        return {name: given[name] for name in known if given.get(name) is not None} if tiled else None

    def _report(self, text: str, level: int) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log(text, level)
        self.chooser.status.show(text)


class EngineVae(comfy.sd.VAE):
    """It shares the network and the patcher of the VAE that it was made from, which is left untouched."""

    def __init__(self, vae: Any, routes: Mapping[str, Route | None]) -> None:
        self.__dict__.update(vars(plain(vae)))
        merged = {**(vae.anvil_routes if isinstance(vae, EngineVae) else {}), **routes}
        self.anvil_routes: dict[str, Route] = {name: route for name, route in merged.items() if route is not None}

    if hasattr(comfy.sd.VAE, "clone"):  # ComfyUI's own gives a VAE without the engines

        def clone(self) -> "EngineVae":
            return EngineVae(plain(self).clone(), self.anvil_routes)

    def encode(self, pixel_samples: torch.Tensor, *args: Any, **options: Any) -> Any:
        return self._anvil_run(ENCODER, pixel_samples, False, args, options)

    def decode(self, samples_in: torch.Tensor, *args: Any, **options: Any) -> Any:
        return self._anvil_run(DECODER, samples_in, False, args, options)

    def encode_tiled(self, pixel_samples: torch.Tensor, *args: Any, **options: Any) -> Any:
        return self._anvil_run(ENCODER, pixel_samples, True, args, options)

    def decode_tiled(self, samples: torch.Tensor, *args: Any, **options: Any) -> Any:
        return self._anvil_run(DECODER, samples, True, args, options)

    def _anvil_run(self, direction: str, *call: Any) -> Any:
        route = self.anvil_routes.get(direction)
        with one_at_a_time:
            return _in_pytorch(plain(self), direction, *call) if route is None else route.run(plain(self), *call)


def plain(vae: Any) -> Any:
    """A copy that runs in PyTorch."""
    if type(vae) not in (comfy.sd.VAE, EngineVae):
        raise UnsupportedError(
            f"This VAE is a {type(vae).__module__}.{type(vae).__qualname__}, whose own code no engine contains. "
            "Load it with ComfyUI's own Load VAE node, or connect it without this node."
        )
    copy = object.__new__(comfy.sd.VAE)
    vars(copy).update({name: value for name, value in vars(vae).items() if name != "anvil_routes"})
    return copy


def _in_pytorch(
    vae: Any, direction: str, samples: torch.Tensor, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    return getattr(vae, _METHODS[direction] + ("_tiled" if tiled else ""))(samples, *args, **options)
