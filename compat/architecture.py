"""A legacy plan as an architecture: the whole network is inside it."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ..arch.base import Architecture, Core, Draw, Network, for_rows
from ..arch.patches import cropped, from_patches, in_patches
from ..runtime.errors import OutOfProfileError, UnsupportedError
from ..runtime.profile import Profile, Size
from ..runtime.splitter import Call
from .kinds import Kind
from .plan_inputs import PlanInputs

DOWNSCALE = 8
_NEVER_TRACED = "A legacy plan is only run, never traced."


@dataclass(frozen=True, kw_only=True)
class LegacyArchitecture(Architecture):
    kind: Kind
    inputs: PlanInputs
    clip_frames: int = 1

    name = "foreign"
    frames_per_latent = 4  # Anima's, the only latents with a time axis

    @property
    def repeats_prompts(self) -> bool:  # type: ignore[override]
        return self.kind.patch == 1  # the UNets

    def accepts(self, argument: str) -> bool:
        # PyTorch ignores these too: one is for a ControlNet, and Flux schnell has no layer for the other.
        unread = argument == "crossattn_controlnet" or (argument == "guidance" and self.kind.is_flux)
        return argument in self.inputs.names or unread or (argument == "num_video_frames" and self.kind.is_clip)

    def profile(self) -> Profile:
        ends = [
            self._size(x, context[1], self.clip_frames)
            for x, context in zip(self.inputs.shapes["x"], self.inputs.shapes["context"], strict=True)
        ]
        if self.repeats_prompts:
            ends[0] = ends[0]._replace(tokens=1)
        return Profile(*ends)

    def size(self, call: Call) -> Size:
        x, patch = call["x"], self.kind.patch
        if "context" not in call or x.ndim != self.kind.rank:
            raise UnsupportedError(
                f"The engine needs a prompt and a latent of {self.kind.rank} dimensions, but got {sorted(call)} with "
                f"a latent of shape {list(x.shape)}. Use the text encoder and the latent node of its model."
            )
        padded = (*x.shape[:-2], *(-(-cells // patch) * patch for cells in x.shape[-2:]))
        return self._size(padded, call["context"].shape[1], call.get("num_video_frames", 1))

    def rows_per_clip(self, size: Size) -> int:
        return self.clip_frames

    def process(self, network: Network, call: Call, core: Core) -> torch.Tensor:
        x = call["x"]
        # Circular padding does not survive an export, so a plan never gets a latent that it would pad.
        padded = from_patches(in_patches(x, self.kind.patch))
        given = {**call, "x": padded, "context": self._long_enough(call["context"])}
        if self.kind.is_flux:
            width = self.inputs.shapes["y"].max[1]
            given["y"] = call["y"][:, :width] if "y" in call else x.new_zeros(1, width)
        output = core({name: self._checked(argument, given, len(x)) for argument, name in self.inputs.names.items()})
        if output.shape != (expected := (len(x), self.kind.channels, *padded.shape[2:])):
            raise UnsupportedError(
                f"The engine's result has the shape {list(output.shape)}, not {list(expected)}. Check model_type."
            )
        return cropped(output, x)

    def example(self, network: Network, size: Size, draw: Draw) -> NoReturn:
        raise TypeError(_NEVER_TRACED)

    def traced_forward(self, network: Network, inputs: dict[str, torch.Tensor], options: dict[str, Any]) -> NoReturn:
        raise TypeError(_NEVER_TRACED)

    def _size(self, x: tuple[int, ...], tokens: int, clip_frames: int) -> Size:
        frames = 1 + (x[2] - 1) * self.frames_per_latent if self.kind.is_anima else clip_frames
        return Size(max(x[0] // clip_frames, 1), x[-1] * DOWNSCALE, x[-2] * DOWNSCALE, tokens, frames)

    def _long_enough(self, context: torch.Tensor) -> torch.Tensor:
        """Repeats a prompt that is shorter than the plan's shortest, which leaves cross-attention as it is."""
        fewest, _, most = (end[1] for end in self.inputs.shapes["context"])
        if context.shape[1] >= fewest:
            return context
        repeats = -(-fewest // context.shape[1])
        if repeats * context.shape[1] > most:
            raise OutOfProfileError(
                f"This engine takes prompts of {fewest} to {most} tokens, and one of {context.shape[1]} cannot be "
                "repeated to such a length. Export the checkpoint again: the new file takes any shorter prompt."
            )
        return context.repeat(1, repeats, 1)

    def _checked(self, argument: str, given: Call, rows: int) -> torch.Tensor:
        name, (low, _, high) = self.inputs.names[argument], self.inputs.shapes[argument]
        if argument not in given:
            raise UnsupportedError(
                f"The engine needs '{name}', and this call has none. Remove the node that turns it off, or check "
                "model_type."
            )
        tensor = for_rows(given[argument], rows)
        if tensor.ndim != len(low) or any(not a <= n <= b for a, n, b in zip(low, tensor.shape, high, strict=True)):
            taken = list(low) if low == high else f"{list(low)} to {list(high)}"
            raise UnsupportedError(
                f"The engine takes '{name}' with the shape {taken}, but got {list(tensor.shape)}. "
                "Check that model_type, the text encoder and the latent are those of the engine's model."
            )
        return tensor
