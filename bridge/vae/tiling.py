"""The tiles that a call to a VAE asks for, and those that an engine can give it."""

from collections import Counter
from typing import NamedTuple

from ...runtime.vae.layout import CELL, ONE_PASS, VaeLayout
from ...runtime.vae.tiles import Tiling, spans

# Each tuned size costs a longer build and some VRAM. A picture has at most three besides the whole tile.
_MOST_EDGE_TILES = 2
# AnvilLoadVAE has no `tile`.
IN_SMALLER_TILES = "use the tiled VAE nodes with a smaller tile_size"


class Job(NamedTuple):
    frames: int  # of the clip, in pixels' time
    height: int
    width: int
    asked: Tiling | None = None  # by a tiled node

    @property
    def tiling(self) -> Tiling:
        """ComfyUI's own."""
        return self.asked or Tiling(self.height // CELL, self.width // CELL, 0)

    def first_tile(self, tiling: Tiling) -> tuple[int, int]:
        """Its height and width in pixels."""
        heights = _sides(self.height, tiling.height, tiling.overlap)
        return heights[0], _sides(self.width, tiling.width, tiling.overlap)[0]

    def __str__(self) -> str:
        height, width = self.first_tile(self.tiling)
        return f"{width}x{height} {'whole' if (height, width) == (self.height, self.width) else 'in each tile'}"


def takes_own_tiles(layout: VaeLayout, job: Job) -> bool:
    """Whether the engine's tiles can be the size of ComfyUI's."""
    used, largest = [side // CELL for side in job.first_tile(job.tiling)], layout.tile // CELL
    return used == [largest, largest] or (layout.mode != ONE_PASS and max(used) <= largest)


def tiling_for(layout: VaeLayout, job: Job) -> Tiling:
    if takes_own_tiles(layout, job):
        return job.tiling
    largest = layout.tile // CELL
    return Tiling(largest, largest, largest // 4 if job.asked is None else min(job.asked.overlap, largest // 4))


def edge_tiles(layout: VaeLayout, job: Job, main_tile: tuple[int, int]) -> list[tuple[int, int]]:
    """The heights and widths of the other tiles that take most of a clip's pixels."""
    tiling = tiling_for(layout, job)
    pixels: Counter[tuple[int, int]] = Counter()
    for height in _sides(job.height, tiling.height, tiling.overlap):
        for width in _sides(job.width, tiling.width, tiling.overlap):
            pixels[height, width] += height * width
    del pixels[main_tile]
    sizes = [size for size, _ in pixels.most_common() if min(size) >= 2 * CELL]
    return sizes[:_MOST_EDGE_TILES] if job.frames > 1 else []


def _sides(side: int, tile: int, overlap: int) -> list[int]:
    """The last tile takes the pixels that do not fill a cell."""
    *others, last = spans(side // CELL, tile, overlap, 1)
    return [*((span.stop - span.start) * CELL for span in others), side - last.start * CELL]


def has_whole_tiles_only(job: Job) -> bool:
    """Whether ComfyUI's grid ends at the picture's edges, as one of a one-pass plan must."""
    height, width, overlap = job.tiling
    sides = {*_sides(job.height, height, overlap), *_sides(job.width, width, overlap)}
    return len(sides) == 1 and not sides.pop() % CELL
