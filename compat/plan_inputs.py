"""What a legacy plan takes, under ComfyUI's names for a network's arguments."""

from dataclasses import dataclass

import torch

from ..runtime.engine import ShapeRange
from ..runtime.errors import BundleError
from ..runtime.program.runner import Runner
from .kinds import Kind

_SPELLINGS = {
    "x": ("x", "latent", "cx"),
    "timestep": ("timesteps", "timestep", "t"),
    "context": ("context", "ctx"),
    "y": ("y", "vector_cond"),
    "guidance": ("guidance",),
}
_RANKS = {"timestep": 1, "context": 3, "y": 2, "guidance": 1}
_PROBE_CELLS, _PROBE_TOKENS = 32, 77


@dataclass(frozen=True)
class PlanInputs:
    names: dict[str, str]  # the plan's, by argument
    shapes: dict[str, ShapeRange]  # by argument
    dtype: torch.dtype

    @property
    def in_channels(self) -> int:
        return self.shapes["x"].min[1]

    def require_kind(self, kind: Kind, file_name: str, model_type: str) -> None:
        if misfit := self._misfit(kind):
            raise BundleError(
                f"{file_name} does not suit model_type '{model_type}': {misfit}. Choose the model_type that it was "
                "exported from, or export the checkpoint again."
            )

    def probe(self) -> dict[str, torch.Tensor]:
        """Small random inputs by the plan's names, always the same."""
        generator, inputs = torch.Generator().manual_seed(0), {}
        for argument, (low, _, high) in self.shapes.items():
            length = _PROBE_TOKENS if argument == "context" else _PROBE_CELLS
            shape = [low[0], *(min(max(length, least), most) for least, most in zip(low[1:], high[1:], strict=True))]
            values = torch.randn(shape, generator=generator) if len(shape) > 1 else torch.full(shape, 0.5)
            inputs[self.names[argument]] = values
        return inputs

    def _misfit(self, kind: Kind) -> str:
        needed = ["x", "timestep", "context", *["y"] * kind.pooled]
        for argument in needed:
            if argument not in self.names:
                return f"it has no input {' or '.join(map(repr, _SPELLINGS[argument]))}"
        for argument, name in self.names.items():
            shape = self.shapes[argument].opt
            if argument not in needed and not (argument == "guidance" and kind.is_flux):
                return f"it takes '{name}', which that model does not give"
            if len(shape) != _RANKS.get(argument, kind.rank):
                return f"its input '{name}' has the shape {list(shape)}"
        if self.in_channels not in kind.configs:
            return f"its latent has {self.in_channels} channels, not {' or '.join(map(str, kind.configs))}"
        return ""


def inputs_of(engine: Runner, file_name: str) -> PlanInputs:
    shapes, dtypes = engine.engines[0].input_shapes, engine.engines[0].input_dtypes
    found = {argument: [name for name in spellings if name in shapes] for argument, spellings in _SPELLINGS.items()}
    names = {argument: present[0] for argument, present in found.items() if present}
    if "x" not in names or len(names) != len(shapes):
        raise BundleError(
            f"{file_name} takes the inputs {list(shapes)!r:.200}, so it is not a diffusion model from ComfyUI_TensorRT "
            "or Reforge. Load it with the pack that made it."
        )
    return PlanInputs(names, {argument: shapes[name] for argument, name in names.items()}, dtypes[names["x"]])


def frames_per_clip(engine: Runner, inputs: PlanInputs, file_name: str) -> int:
    """An SVD plan has its clip length built in, and does not list it. A NaN in one frame spreads to just that clip."""
    probe = inputs.probe()
    probe[inputs.names["x"]][0] = torch.nan
    reached = (~engine.run(dict(probe)).isfinite()).flatten(1).any(1).tolist()
    engine.release()
    frames = sum(reached)
    if not frames or len(reached) % frames or not all(reached[:frames]):
        raise BundleError(
            f"The {len(reached)} rows of {file_name} do not behave as whole clips of SVD. Choose the model_type that "
            "it was exported from, or export the checkpoint again."
        )
    return frames
