"""Builds a graph whole, or in pieces around PyTorch's attention where that is faster."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping

import torch

from ..runtime.cache import DiskCache
from ..runtime.cut_program import PROGRAM, WEIGHT, Program, RunPiece, input_name, piece_prefix
from ..runtime.dtypes import FP8
from ..runtime.engine import Backend, Plan, ShapeRange
from ..runtime.progress import OnProgress, part_of
from .attention_choice import may_cut, pytorch_attends_faster
from .cutting import Piece, cut_at_attention

logger = logging.getLogger(__name__)


def build_plan(
    backend: Backend,
    graph: bytes,
    dtype: torch.dtype,
    shapes: Mapping[str, ShapeRange],
    constants: Mapping[str, torch.Tensor],
    refittable: Collection[str],
    cache: DiskCache,
    on_progress: OnProgress,
) -> Plan:
    cut = None
    if may_cut(backend):
        try:
            # TensorRT takes FP8 only as constants, and a shared piece has none.
            cut = cut_at_attention(graph, shapes, {name for name in constants if constants[name].dtype == FP8})
        except Exception:  # a network with no declaration may hold any op
            logger.warning(
                "TensorRT Anvil could not cut this graph at attention, so it builds it whole.", exc_info=True
            )
    if cut is None or not pytorch_attends_faster(backend, dtype, cache):
        return backend.build(graph, shapes, constants, refittable, on_progress)
    return _build_pieces(backend, *cut, constants, refittable, on_progress)


def _build_pieces(
    backend: Backend,
    pieces: list[Piece],
    program: Program,
    constants: Mapping[str, torch.Tensor],
    refittable: Collection[str],
    on_progress: OnProgress,
) -> Plan:
    """A piece that several steps share takes their constants as inputs."""
    plan = {PROGRAM: program.to_tensor()}
    steps = [step for step in program.steps if isinstance(step, RunPiece)]
    uses = Counter(step.piece for step in steps)
    inside: dict[int, dict[str, str]] = {step.piece: {} for step in steps}
    for step in steps:
        read = {input_name(at): name for at, name in enumerate(step.inputs) if name in constants}
        if uses[step.piece] == 1:
            inside[step.piece] = read
        else:
            plan |= {WEIGHT + name: constants[name] for name in read.values()}
    for index, piece in enumerate(pieces):
        built = backend.build(
            piece.onnx,
            piece.shapes,
            {own: constants[name] for own, name in inside[index].items()},
            [own for own, name in inside[index].items() if name in refittable],
            part_of(on_progress, index / len(pieces), (index + 1) / len(pieces)),
        )
        plan |= {piece_prefix(index) + name: tensor for name, tensor in built.items()}
    return plan
