"""What a VAE's engines take and give. These names and shapes are part of the file formats."""

import re
from dataclasses import dataclass

ENCODER, DECODER = "encoder", "decoder"
DIRECTIONS = (ENCODER, DECODER)
TILES = (256, 512)
CELL = 8  # pixels along each side of a latent cell
FRAMES_PER_LATENT = 4  # but the first latent has one frame
MOST_FRAMES = 4093  # of one pass

# Modes. A still picture is one call; a clip is a head call and then steps, or one pass of a fixed length and size.
STILL, STREAMED, ONE_PASS = "still", "streamed", "one_pass"
WHOLE, HEAD, STEP = "whole", "head", "step"
INPUT, OUTPUT = "input", "output"  # frames x channels x height x width
PAST, PRESENT = "past/", "present/"  # before each cache's name
ONE_PASS_TENSORS = {ENCODER: ("video", "latent_raw"), DECODER: ("latent", "sample")}  # 1 x channels x frames x …

PLAN_SUFFIX = ".rtxplan"
_PLAN_NAMES = {
    ENCODER: re.compile(r"vae_encoder_(?P<frames>\d{1,5})f_tile(?P<tile>\d{1,4})"),
    DECODER: re.compile(r"vae_decoder_tile_(?P<tile>\d{1,4})_(?P<frames>\d{1,5})f"),
}
# At 2048 pixels, a still's largest tensor has half of the 2^31 elements that TensorRT allows.
_STILL_SIDES = (32, 1024, 2048)


@dataclass(frozen=True)
class VaeLayout:
    direction: str
    mode: str
    tile: int = 0  # pixels; stills have none unless asked, and their engines do not depend on it
    frames: int = 0  # of one pass

    def __post_init__(self) -> None:
        tile_fits = (0 if self.mode == STILL else CELL) <= self.tile <= _STILL_SIDES[2] and self.tile % CELL == 0
        frames_fit = self.frames in (range(1, MOST_FRAMES + 1, FRAMES_PER_LATENT) if self.mode == ONE_PASS else (0,))
        if not (self.direction in DIRECTIONS and self.mode in (STILL, STREAMED, ONE_PASS) and tile_fits and frames_fit):
            raise ValueError(f"impossible {self!r}")

    @property
    def engines(self) -> tuple[str, ...]:
        return (HEAD, STEP) if self.mode == STREAMED else (WHOLE,)

    @property
    def pixels_per_input(self) -> int:
        return 1 if self.direction == ENCODER else CELL

    @property
    def sides(self) -> tuple[int, int, int]:
        """The least, the tuned and the greatest width and height, in pixels."""
        if self.mode == STILL:
            return _STILL_SIDES
        if self.mode == ONE_PASS:
            return self.tile, self.tile, self.tile
        # A picture's last tile takes the pixels that do not fill a cell.
        return CELL, self.tile, self.tile + CELL - self.pixels_per_input

    @property
    def stem(self) -> str:
        """For one pass, the name under which such plans are published."""
        if self.mode != ONE_PASS:
            return f"{self.direction}_tile{self.tile}" if self.tile else self.direction
        if self.direction == ENCODER:
            return f"vae_encoder_{self.frames}f_tile{self.tile}"
        return f"vae_decoder_tile_{self.tile}_{self.frames}f"

    def __str__(self) -> str:
        if self.mode == STILL:
            sizes = f"in tiles of {self.tile}" if self.tile else f"of {self.sides[0]} to {self.sides[2]} pixels a side"
            return f"{self.direction} for pictures {sizes}"
        if self.frames:
            return f"{self.direction} for {self.frames} frames, in tiles of {self.tile}"
        return f"{self.direction} for any clip, up to {self.tile} pixels a side at once"


def layout_of_plan(stem: str) -> VaeLayout | None:
    """A bare plan has no manifest, so its name is all that says what it holds until it is loaded."""
    for direction, pattern in _PLAN_NAMES.items():
        if found := pattern.search(stem):
            try:
                return VaeLayout(direction, ONE_PASS, int(found["tile"]), int(found["frames"]))
            except ValueError:
                return None
    return None


def latents_for(frames: int) -> int:
    """Frames after the last whole group of four are not encoded, as in ComfyUI."""
    return (frames - 1) // FRAMES_PER_LATENT + 1


def frames_for(latents: int) -> int:
    return (latents - 1) * FRAMES_PER_LATENT + 1
