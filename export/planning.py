"""Builds a graph whole, or in pieces around PyTorch's attention where that is faster."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import torch

from ..runtime.cache import DiskCache
from ..runtime.cut_program import PROGRAM, WEIGHT, Program, RunPiece, input_name, piece_prefix
from ..runtime.dtypes import FP8
from ..runtime.engine import Backend, Plan, ShapeRange
from ..runtime.errors import BackendError
from ..runtime.progress import OnProgress, part_of
from .attention_choice import may_cut, pytorch_attends_faster
from .cutting import Piece, cut_at_attention
from .resources import needs_of_build, require_room
from .verify import Verdict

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
    check: Callable[[Plan], Verdict],
) -> tuple[Plan, Verdict]:
    """A cut graph that the backend cannot build, or that fails `check`, is built whole."""
    # FP8 constants cannot become the inputs of a shared piece, so every block would need an engine of its own.
    has_fp8 = any(weight.dtype == FP8 for weight in constants.values())
    cut = _cut_if_faster(backend, graph, dtype, shapes, cache) if may_cut(backend) and not has_fp8 else None
    on_progress(0)
    if cut is not None:
        try:
            plan = _build_pieces(backend, *cut, constants, refittable, on_progress)
            return plan, check(plan)
        except BackendError as error:
            logger.warning("TensorRT Anvil: cut at attention, the engine failed, so it is built whole. %s", error)
    if may_cut(backend):  # the estimate before the trace allowed for a cut
        whole = needs_of_build(sum(weight.nbytes for weight in constants.values()), bound_bytes=0)
        require_room(whole._replace(vram=0, disk=0), backend.device, cache.folder)
    plan = backend.build(graph, shapes, constants, refittable, on_progress)
    return plan, check(plan)


def _cut_if_faster(
    backend: Backend, graph: bytes, dtype: torch.dtype, shapes: Mapping[str, ShapeRange], cache: DiskCache
) -> tuple[list[Piece], Program] | None:
    try:
        cut = cut_at_attention(graph, shapes)
        return cut if cut and pytorch_attends_faster(backend, dtype, cache) else None
    except Exception:  # an undeclared network may hold any op, and the measurement may not fit in VRAM
        logger.warning("TensorRT Anvil could not cut this graph at attention, so it stays whole.", exc_info=True)
        return None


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
