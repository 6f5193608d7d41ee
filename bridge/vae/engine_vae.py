"""A VAE whose public methods run on engines, or in PyTorch with a notice."""

import copy
import functools
import logging
from collections.abc import Mapping
from typing import Any

import comfy.sd
import torch

from ...arch.units import work_of
from ...runtime.errors import BackendError, NotFiniteError, OutOfProfileError, ShortageError
from ...runtime.vae.layout import DECODER, ENCODER, VaeLayout
from ...runtime.vae.tiles import require_finite
from ..accelerate.report import WORK, Report
from ..record import UNTIMED
from ..unsupported import refuse
from .blocks import BlockRoute, in_pytorch
from .choosing import Chooser
from .clips import Notice, run_clip
from .resident import one_at_a_time
from .speed import Run, seconds_for
from .stills import run_stills
from .unsupported import in_vae

_TILE_SETTINGS = ("tile_x", "tile_y", "overlap", "tile_t", "overlap_t")


class Route:
    """One direction's way to an engine of the whole network. `blocks` takes the calls that this does not."""

    def __init__(self, chooser: Chooser, blocks: BlockRoute | None = None) -> None:
        self.chooser, self._blocks = chooser, blocks
        self.engine_calls = self.pytorch_calls = 0
        self.report = Report(chooser.status, "")  # of the latest call
        self._work = work_of(chooser.source.vae.first_stage_model)

    def run(self, vae: Any, samples: torch.Tensor, tiled: bool, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        direction, status = self.chooser.direction, self.chooser.status
        with status.failing():
            try:
                own = functools.partial(in_pytorch, vae, direction, tiled=tiled, args=args, options=options)
                return self._on_the_engine(vae, samples, self._admit(vae, tiled, args, options), own)
            except self.chooser.left_to_pytorch as error:
                reason, cause = str(error), type(error)
            # After these, blocks would do no better.
            if self._blocks is None or cause in (ShortageError, NotFiniteError, BackendError):
                self.report = Report(status, "")
                self.report.counts[WORK] += self._work
                self.report.in_pytorch(f"the {direction}", reason)
                self.report.conclude()
                result = in_pytorch(vae, direction, samples, tiled, args, options)
            else:
                if cause is not OutOfProfileError:
                    status.note(f"The {direction} runs block by block, which is slower. {reason}")
                result, self.report = self._blocks.run(vae, samples, tiled, args, options), self._blocks.report
            self.engine_calls += bool(self.report.share)
            self.pytorch_calls += not self.report.share
            if not self.report.share:  # or it has been looked through already
                require_finite(result, samples, f"in the {direction}")
            return result

    def _on_the_engine(self, vae: Any, samples: torch.Tensor, tiles: dict[str, int] | None, own: Run) -> torch.Tensor:
        notices: list[str] = []

        def run(given: torch.Tensor, notice: Notice = lambda text: None) -> tuple[torch.Tensor, VaeLayout]:
            if self.chooser.source.family.takes_clips:
                return run_clip(vae, self.chooser, given, tiles, notice)
            return run_stills(vae, self.chooser, given, tiles)

        result, layout = run(samples, notices.append)
        seconds = seconds_for(self.chooser, layout, samples, tiles, own, lambda part: run(part)[0])
        self.engine_calls += 1
        self.report = Report(self.chooser.status, self.chooser.built_with)
        self.report.counts[WORK] += self._work
        self.report.counts[UNTIMED] += not all(seconds)
        self.report.on_engines(self._work, *seconds)
        self.report.conclude()
        text = " ".join([f"On the engine: {layout}.", *dict.fromkeys(notices)])
        self.chooser.status.note(text, logging.WARNING if notices else logging.INFO)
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


class EngineVae(comfy.sd.VAE):
    """It shares the network and the patcher of the VAE that it was made from, which is left untouched."""

    def __init__(self, vae: Any, routes: Mapping[str, Route | BlockRoute | None]) -> None:
        self.__dict__.update(vars(plain(vae)))
        merged = {**(vae.anvil_routes if isinstance(vae, EngineVae) else {}), **routes}
        self.anvil_routes: dict[str, Any] = {name: route for name, route in merged.items() if route is not None}

    if hasattr(comfy.sd.VAE, "clone"):  # ComfyUI's own gives a VAE without the engines

        def clone(self) -> "EngineVae":
            return with_routes(plain(self).clone(), self.anvil_routes)

    def __deepcopy__(self, memo: Any) -> "EngineVae":
        """Packs for seamless textures change such a copy. Engines are not copied."""
        return with_routes(copy.deepcopy(plain(self), memo), self.anvil_routes)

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
            return in_pytorch(plain(self), direction, *call) if route is None else route.run(plain(self), *call)


def with_routes(vae: Any, routes: Mapping[str, Route | BlockRoute | None]) -> EngineVae:
    """Another pack's subclass keeps its own methods."""
    base = type(plain(vae))
    return (EngineVae if base is comfy.sd.VAE else type(base.__name__, (EngineVae, base), {}))(vae, routes)  # type: ignore[no-any-return]


def plain(vae: Any) -> Any:
    """A copy that runs in PyTorch."""
    made: Any = object.__new__(next(each for each in type(vae).__mro__ if not issubclass(each, EngineVae)))
    vars(made).update({name: value for name, value in vars(vae).items() if name != "anvil_routes"})
    return made
