"""What every backend offers: building a plan from a graph, and running it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .progress import OnProgress

Shape = tuple[int, ...]
Plan = dict[str, torch.Tensor]
"""A built engine, as the tensors that a bundle stores."""
CONSTANT = "constant/"  # before a constant's name, in a plan for ONNX Runtime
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


def input_name(index: int) -> str:
    """Of a subgraph. Its tensors are numbered, so that equal subgraphs have one plan."""
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"


class BuiltWith(NamedTuple):
    backend: str
    version: str
    gpu: str
    platform: str

    def __str__(self) -> str:
        return f"{TITLES.get(self.backend, self.backend)} {self.version} on {self.gpu} ({self.platform})"


class Launcher(ABC):
    """Runs an engine at one set of shapes, on the current stream."""

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can record its calls."""
        return False

    @abstractmethod
    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]: ...


class Engine(ABC):
    device: torch.device
    # What the plan itself says. Weights that are its constants are not among the inputs.
    input_shapes: dict[str, ShapeRange]
    input_dtypes: dict[str, torch.dtype]
    output_names: list[str]

    @abstractmethod
    def launcher(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Launcher:
        """It takes the inputs in the order of `shapes`, and gives the outputs in that of `outputs`."""

    @abstractmethod
    def run(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Every output by name, for inputs of any shapes that it takes."""

    @abstractmethod
    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Replace weights inside the plan. After a failure the engine must be closed."""

    def companions(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        """The weights that the plan has fused with these, and that a refit of these must bring along."""
        return []

    def save_kernels(self) -> None:  # noqa: B027
        """Those that it has compiled as it ran, for the next process."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. It cannot run afterwards."""


class Backend(ABC):
    device: torch.device
    built_with: BuiltWith
    takes_fp8: bool
    is_capturable = False  # whether CUDA graphs can record its engines
    multiplies_in_fp32 = True  # whether it has matmuls and 3-D convolutions in fp32
    sums_convolutions = True  # whether an encoder is right with sums of convolutions for its 3-D ones
    has_exact_group_norm = True  # at any number of pixels
    takes_single_cells = True  # whether a VAE is right on a tile of one latent cell
    stores_scores = False  # whether attention takes memory for every pair of tokens
    has_static_kernels = False  # whether `build` makes use of `tuned`

    @abstractmethod
    def compute_dtype(self, wanted: torch.dtype) -> torch.dtype:
        """`wanted`, or the nearest dtype that this backend computes in."""

    def multiplies_in(self, dtype: torch.dtype) -> bool:
        return self.compute_dtype(dtype) == dtype and (dtype.itemsize < 4 or self.multiplies_in_fp32)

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

        Each of `tuned` is a point within `shapes` that deserves static-shape kernels.
        """

    @abstractmethod
    def load(self, plan: Plan, graph_key: str) -> Engine:
        """Engines with one `graph_key` share their compiled kernels."""
