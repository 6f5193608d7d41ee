"""Builds a graph whole, or in pieces where that runs faster or builds sooner."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from ..arch.svd import SVD
from ..arch.unet import UNet
from ..runtime.cache import DiskCache
from ..runtime.cut_program import PROGRAM, WEIGHT, RunPiece, input_name, piece_prefix
from ..runtime.engine import Backend, PieceJob, Plan, Shape, ShapeRange
from ..runtime.errors import BackendError
from ..runtime.progress import OnProgress, part_of
from .attention_flags import flag_asks_for_a_cut
from .cut_choice import ATTENTION, PRODUCTS, PYTORCH, Work, may_cut, pytorch_is_faster
from .cutting import Cut, cut_at_attention, cut_evenly
from .filter_products import usual_share, with_filter_products
from .graph import GraphSpec
from .resources import needs_of_build, require_room
from .tokens_first import with_tokens_first
from .twin import block_matrices
from .verify import Verdict

logger = logging.getLogger(__name__)

T = TypeVar("T")
V = TypeVar("V")

# Below this area, a call takes too little time to repay a second profile.
_LEAST_TUNED_PIXELS = 256 * 256


@dataclass(frozen=True)
class Recipe:
    spec: GraphSpec
    graph: bytes
    constants: Mapping[str, torch.Tensor]
    refittable: Collection[str]
    graph_key: str = ""  # that the plan will be loaded with


def is_tuned(spec: GraphSpec, backend: Backend, is_whole: bool = False) -> bool:
    """Whether the tuned size gets kernels of its own.

    A UNet's prompt reaches few of its layers, so that range alone repays only one profile, in an engine that is whole.
    """
    ignored = {"tokens"} if _is_unet(spec) and not is_whole else set()
    tuned, axes = spec.profile.opt, set(spec.profile.ranged_axes) - ignored
    return backend.favours_fixed_shapes and bool(axes) and tuned.width * tuned.height >= _LEAST_TUNED_PIXELS


def build_plan(
    backend: Backend, recipe: Recipe, cache: DiskCache, on_progress: OnProgress, check: Callable[[Plan], Verdict]
) -> tuple[Plan, Verdict]:
    """A form that the backend cannot build, or that fails `check`, gives way to the next. The last is as traced."""
    tunes = is_tuned(recipe.spec, backend)

    def attempt(form: Cut | Recipe) -> tuple[Plan, Verdict]:
        on_progress(0)
        # The estimate before the trace allowed for a cut at attention, which leaves the builder few constants.
        if may_cut(backend) and (isinstance(form, Recipe) or form.program.is_even):
            whole = needs_of_build(sum(weight.nbytes for weight in recipe.constants.values()), bound_bytes=0)
            require_room(whole._replace(vram=0, disk=0), backend.device, cache.folder)
        if isinstance(form, Cut):
            build = functools.partial(_build_pieces, backend, recipe, form, on_progress)
            return tuned_if_right(build, check, tunes and bool(pieces_to_tune(form)))
        build = functools.partial(_build_whole, backend, form, on_progress)
        return tuned_if_right(build, check, is_tuned(recipe.spec, backend, is_whole=True))

    for form in _good_forms(backend, recipe, cache):
        try:
            return attempt(form)
        except BackendError as error:
            label = f"cut {form.label}" if isinstance(form, Cut) else "with tokens first"
            logger.warning("TensorRT Anvil: %s, the engine failed, so it is built without. %s", label, error)
    return attempt(recipe)


def tuned_if_right(build: Callable[[bool], T], check: Callable[[T], V], tunes: bool) -> tuple[T, V]:
    """TensorRT-RTX's kernels for one size have faults that its general ones have not."""

    def build_and_check(tuning: bool) -> tuple[T, V]:
        built = build(tuning)
        return built, check(built)

    if tunes:
        try:
            return build_and_check(True)
        except BackendError as error:
            logger.warning("TensorRT Anvil: tuned to one size, the engine failed, so it is built untuned. %s", error)
    return build_and_check(False)


def pieces_to_tune(cut: Cut) -> list[int]:
    """After a cut at products, too little is left in the pieces to repay that."""
    return [] if cut.has_products else [index for index, piece in enumerate(cut.pieces) if piece.shapes]


def _cut_at_products(recipe: Recipe) -> Cut | None:
    cut = cut_at_attention(recipe.graph, recipe.spec.shape_ranges(), block_matrices(recipe.spec.twin))
    return cut if cut and cut.has_products else None


def _good_forms(backend: Backend, recipe: Recipe, cache: DiskCache) -> Iterator[Cut | Recipe]:
    """The best first."""
    spec = recipe.spec
    choices: list[tuple[list[Work], Callable[[], Cut | Recipe | None]]] = []
    # A UNet gains less from PyTorch's attention than it loses to the cut, and would need more scratch.
    if may_cut(backend) and (ATTENTION.setting == PYTORCH or not isinstance(spec.architecture, UNet | SVD)):
        # A UNet's products differ from level to level, and would need dozens of pieces.
        if may_cut(backend, PRODUCTS) and not _is_unet(spec) and not spec.fp8:
            choices.append(([ATTENTION, PRODUCTS], lambda: _cut_at_products(recipe)))
        choices.append(([ATTENTION], lambda: cut_at_attention(recipe.graph, spec.shape_ranges())))
    if type(spec.architecture) is UNet:
        choices.append(([], lambda: _form_of_unet(backend, recipe)))
    for taken_over, find in choices:
        try:
            form = find()
            in_doubt = [
                work for work in taken_over if work is not ATTENTION or not flag_asks_for_a_cut(spec.architecture)
            ]
            is_faster = form and all(pytorch_is_faster(work, backend, spec.dtype, cache) for work in in_doubt)
        except Exception:  # the measurement may not fit in VRAM
            logger.warning("TensorRT Anvil could not cut this graph, and goes on without that cut.", exc_info=True)
            continue
        if form and is_faster:
            yield form


def _form_of_unet(backend: Backend, recipe: Recipe) -> Cut | Recipe | None:
    shapes, rearranged = recipe.spec.shape_ranges(), None
    if recipe.spec.dtype in backend.tokens_first_in:
        rearranged = replace(recipe, graph=with_tokens_first(recipe.graph, shapes))
    cut = cut_evenly((rearranged or recipe).graph, shapes) if backend.favours_short_graphs else None
    if cut or not rearranged:
        return cut
    return replace(recipe, graph=with_filter_products(rearranged.graph, shapes, usual_share(recipe.spec)))


def _build_whole(backend: Backend, recipe: Recipe, on_progress: OnProgress, tunes: bool) -> Plan:
    shapes = recipe.spec.shape_ranges()
    tuned = [_tuned(shapes)] if tunes else []
    return backend.build(recipe.graph, shapes, recipe.constants, recipe.refittable, on_progress, tuned)


def _build_pieces(backend: Backend, recipe: Recipe, cut: Cut, on_progress: OnProgress, tunes: bool) -> Plan:
    """A piece that several steps share takes their constants as inputs. So does PyTorch."""
    constants, uses = recipe.constants, cut.program.uses
    to_tune = pieces_to_tune(cut) if tunes else []
    # Only even pieces take long enough to repay a process each.
    program, pieces = cut.program._replace(own_kernels=cut.program.is_even), cut.pieces
    plan = {PROGRAM: program.to_tensor()}
    inside: dict[int, dict[str, str]] = {index: {} for index in range(len(pieces))}
    for step in cut.program.steps:
        read = {input_name(at): name for at, name in enumerate(step.inputs) if name in constants}
        if isinstance(step, RunPiece) and uses[step.piece] == 1:
            inside[step.piece] = read
        else:
            plan |= {WEIGHT + name: constants[name] for name in read.values()}

    has_filter_products = program.is_even and recipe.spec.dtype in backend.tokens_first_in
    share = usual_share(recipe.spec)
    jobs = [
        PieceJob(
            with_filter_products(piece.onnx, piece.shapes, share) if has_filter_products else piece.onnx,
            piece.shapes,
            constants={own: constants[name] for own, name in inside[index].items()},
            refittable=[own for own, name in inside[index].items() if name in recipe.refittable],
            tuned=[_tuned(piece.shapes)] if index in to_tune else [],
            graph_key=program.graph_key_of(index, recipe.graph_key),
        )
        for index, piece in enumerate(pieces)
    ]

    def build(index: int, job: PieceJob) -> Plan:
        progress = part_of(on_progress, index / len(jobs), (index + 1) / len(jobs))
        return backend.build(job.graph, job.shapes, job.constants, job.refittable, progress, job.tuned)

    side_by_side = backend.build_pieces(jobs, on_progress) if program.own_kernels else None
    for index, part in enumerate(side_by_side or itertools.starmap(build, enumerate(jobs))):
        plan |= {piece_prefix(index) + name: tensor for name, tensor in part.items()}
    return plan


def _is_unet(spec: GraphSpec) -> bool:
    return not spec.architecture.takes_fp8


def _tuned(shapes: Mapping[str, ShapeRange]) -> dict[str, Shape]:
    return {name: shape.opt for name, shape in shapes.items()}
