"""What every backend offers: building a plan from a graph, and running it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .arena import Arena
from .progress import OnProgress

Shape = tuple[int, ...]
Plan = dict[str, torch.Tensor]
"""A built engine, as the tensors that a bundle stores."""
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]
"""Of queries, keys and values that are rows x tokens x heads x width, and a scale."""
Launcher = Callable[..., Sequence[torch.Tensor]]
"""From an engine's inputs to its outputs, each in order."""
TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX", "onnxruntime": "ONNX Runtime"}


class ShapeRange(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape

    def covers(self, shape: Shape) -> bool:
        ends = zip(self.min, shape, self.max, strict=False)
        return len(shape) == len(self.min) and all(low <= length <= high for low, length, high in ends)


@dataclass(frozen=True)
class Zeros:
    """An optional input that this call does not use. All of them share one buffer."""

    shape: Shape


Inputs = dict[str, torch.Tensor | Zeros]
Layout = tuple[tuple[str, Shape, bool], ...]
"""Each input's name and shape, and whether it is unused."""


def layout_of(inputs: Mapping[str, torch.Tensor | Zeros]) -> Layout:
    return tuple((name, tuple(value.shape), isinstance(value, Zeros)) for name, value in inputs.items())


def zeros_for(
    inputs: Mapping[str, torch.Tensor | Zeros], dtypes: Mapping[str, torch.dtype], device: torch.device
) -> dict[str, torch.Tensor]:
    """The unused inputs among `dtypes`, as views of one buffer."""
    shapes = {name: value.shape for name, value in inputs.items() if isinstance(value, Zeros) and name in dtypes}
    sizes = {name: math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items()}
    zeros = torch.zeros(max(sizes.values(), default=0), dtype=torch.uint8, device=device)
    return {name: zeros[: sizes[name]].view(dtypes[name]).view(shape) for name, shape in shapes.items()}


def held_bytes(buffers: Iterable[torch.Tensor], zeros: Mapping[str, torch.Tensor]) -> int:
    """Of those, and of the one buffer behind a result of `zeros_for`."""
    return sum(each.nbytes for each in buffers) + max((each.nbytes for each in zeros.values()), default=0)


def tensors_of(inputs: Mapping[str, torch.Tensor | Zeros]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


class BuiltWith(NamedTuple):
    backend: str
    version: str
    gpu: str
    platform: str

    def __str__(self) -> str:
        return f"{TITLES.get(self.backend, self.backend)} {self.version} on {self.gpu} ({self.platform})"


class PieceJob(NamedTuple):
    """What `Backend.build` takes, for one piece of a graph."""

    graph: bytes
    shapes: Mapping[str, ShapeRange]
    constants: Mapping[str, torch.Tensor]
    refittable: Collection[str]
    tuned: Sequence[Mapping[str, Shape]]
    graph_key: str  # that it will be loaded with


class Engine(ABC):
    device: torch.device

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can record its calls."""
        return False

    @abstractmethod
    def bind(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Read these tensors in place from now on, as the weights that the graph takes as inputs."""

    @abstractmethod
    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Replace weights inside the plan. After a failure the engine must be closed."""

    def companions(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        """The weights that the plan has fused with these, and that a refit of these must bring along."""
        return []

    def attend_with(self, attention: Attention) -> bool:
        """For the attention that runs between its pieces, from now on. False if there is none."""
        return False

    @abstractmethod
    def run(self, inputs: Inputs) -> torch.Tensor:
        """The graph's output, in memory that later calls leave alone."""

    def run_next_rows(self, inputs: Inputs) -> torch.Tensor:
        """As `run`, for more of a split batch, while the GPU is still at work on the rows before."""
        return self.run(inputs)

    @abstractmethod
    def run_all(self, inputs: Mapping[str, torch.Tensor | Zeros]) -> dict[str, torch.Tensor]:
        """Every output by name. For large tensors: inputs are read in place, and no memory is held afterwards."""

    def run_within(self, inputs: Mapping[str, torch.Tensor], arena: Arena) -> dict[str, torch.Tensor]:
        """As `run_all`, on the current stream, and with memory from `arena` if the backend can use it.

        The inputs are on its device, or in pinned RAM, where they stay.
        """
        return self.run_all(inputs)

    def launcher(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Launcher:
        """For calls with just these shapes, on the current stream."""
        return lambda *inputs: list(map(self.run_all(dict(zip(shapes, inputs, strict=True))).__getitem__, outputs))

    @abstractmethod
    def input_shapes(self) -> dict[str, ShapeRange]:
        """What the plan itself says that it takes. Weights that are constants of the plan are not listed."""

    @abstractmethod
    def input_dtypes(self) -> dict[str, torch.dtype]:
        """With the names of `input_shapes`."""

    @abstractmethod
    def working_bytes(self) -> int:
        """The memory held for the latest call's shapes."""

    @abstractmethod
    def rest(self) -> None:
        """Give back the working memory until the next call."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. The engine cannot run afterwards."""


class Backend(ABC):
    device: torch.device
    built_with: BuiltWith
    max_opset: int
    takes_fp8: bool
    multiplies_in_fp32 = True  # whether it has matrix products and 3-D convolutions in fp32
    takes_constant_matrices = True  # whether a gated layer is right with a matrix that is in the plan
    sums_convolutions = True  # whether an encoder is right with sums of convolutions for its 3-D ones
    takes_single_cells = True  # whether a VAE is right on a tile of one latent cell
    stores_scores = False  # whether attention takes memory for every pair of tokens
    favours_fixed_shapes = False  # whether `build` makes use of `tuned`
    favours_short_graphs = False  # whether a graph builds sooner in pieces
    tokens_first_in: Collection[torch.dtype] = ()  # where a UNet's attention is faster with tokens before rows

    @abstractmethod
    def compute_dtype(self, wanted: torch.dtype) -> torch.dtype:
        """`wanted`, or the nearest dtype that this backend computes in."""

    @abstractmethod
    def build(
        self,
        graph: bytes,
        shapes: Mapping[str, ShapeRange],
        constants: Mapping[str, torch.Tensor],
        refittable: Collection[str],
        on_progress: OnProgress,
        tuned: Sequence[Mapping[str, Shape]] = (),
    ) -> Plan:
        """Build an ONNX graph whose weights are all inputs. Those in `constants` move into the plan.

        Each of `tuned` is a point within `shapes` that deserves kernels of its own.
        """

    def build_pieces(self, pieces: Sequence[PieceJob], on_progress: OnProgress) -> list[Plan] | None:
        """Side by side, if this backend and this machine can do that sooner than one `build` after another."""
        return None

    @abstractmethod
    def load(self, plan: Plan, graph_key: str, idle: bool = False) -> Engine:
        """Engines with one `graph_key` share their compiled kernels. An `idle` one takes VRAM only once it runs."""
