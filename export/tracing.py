"""A network to an ONNX graph in which every weight is an input, under its state-dict name."""

import contextlib
import importlib.util
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..arch.base import DYNAMO, TRACING, Network
from ..runtime.cache import DiskCache, key_of
from ..runtime.errors import AnvilError, UnsupportedError
from ..runtime.progress import OnProgress, part_of
from .blocks import Example, Kind, RepeatedBlocks
from .graph import GraphSpec
from .inlining import WEIGHT, with_blocks
from .plain_attention import plain_attention_in, plain_options
from .plain_forms import PlainForms, onnx_forms
from .shapes_only import ShapesOnly, placeholder
from .twin import META, borrowing, weights_of

logger = logging.getLogger(__name__)

_MAX_OPSET = {DYNAMO: 23, TRACING: 20}


class Graph(NamedTuple):
    onnx: bytes
    exporter: str
    opset: int

    def input_names(self) -> set[str]:
        import onnx

        return {value.name for value in onnx.load_from_string(self.onnx).graph.input}


def obtain_graph(spec: GraphSpec, backend_opset: int, cache: DiskCache, on_progress: OnProgress) -> Graph:
    """From the cache, or by the architecture's exporter, or else by the other one."""
    if importlib.util.find_spec("onnxscript") is None:
        raise AnvilError("Exporting needs onnx and onnxscript. Install the pack's requirements.txt.")
    failures = []
    for exporter in dict.fromkeys((spec.architecture.exporter, DYNAMO, TRACING)):
        opset = min(spec.architecture.opset, backend_opset, _MAX_OPSET[exporter])
        name = f"{key_of(spec.key, exporter, opset)}.graph"
        try:
            graph = cache.read(name)
            if graph is None:
                graph = trace(spec, exporter, opset, on_progress)
                cache.write(name, graph)
            return Graph(graph, exporter, opset)
        except UnsupportedError as error:
            raise UnsupportedError(f"{type(spec.twin).__name__} could not be exported to ONNX. {error}") from error
        except AnvilError:
            raise
        except Exception as error:
            logger.warning("The %s exporter failed.", exporter, exc_info=True)
            failures.append(f"The {exporter} exporter said: {_root_cause(error)}")
    raise UnsupportedError(
        f"{type(spec.twin).__name__} could not be exported to ONNX with PyTorch {torch.__version__}. "
        + " ".join(failures)
        + " Update the pack and onnxscript, or run this model in PyTorch."
    )


def trace(spec: GraphSpec, exporter: str, opset: int, on_progress: OnProgress) -> bytes:
    # ComfyUI runs nodes in inference mode, whose tensors the exporters cannot follow.
    with torch.inference_mode(False), torch.no_grad(), plain_attention_in(spec.twin), _quiet():
        if exporter == TRACING:
            return _with_tracing(_whole(spec, spec.weights, {}, on_progress), opset)
        blocks = RepeatedBlocks(spec.twin, spec.weights)
        with blocks.surveying() as options:
            survey = _whole(spec, spec.weights, options, lambda _: on_progress(0))
            survey(*survey.examples.values())
        with blocks.standing_in() as options:
            rest = _whole(spec, blocks.weights_outside(), options, part_of(on_progress, 0, 0.5))
            network = _with_dynamo(rest, opset)
        traced, count = {}, len(blocks.kinds)
        for done, kind in enumerate(blocks.kinds.values()):
            progress = part_of(part_of(on_progress, 0.5, 1), done / count, (done + 1) / count)
            traced[kind.name] = _with_dynamo(_block(spec, kind, progress), opset)
        graph = bytes(with_blocks(network, traced).SerializeToString())
    on_progress(1.0)
    return graph


class _Part(NamedTuple):
    """The whole network, or one of its blocks."""

    network: Network
    compute: Callable[[dict[str, torch.Tensor]], Any]
    inputs: Mapping[str, torch.Tensor | Example]
    dynamic: Mapping[str, list[int]]
    outputs: list[str]
    weights: Mapping[str, torch.Tensor]
    prefix: str = ""  # of its weights' names in the graph


class _Traced(torch.nn.Module):
    def __init__(self, part: _Part, on_progress: OnProgress) -> None:
        super().__init__()
        self.part, self.on_progress, self.training = part, on_progress, False
        named = {**part.inputs, **{part.prefix + name: weight for name, weight in part.weights.items()}}
        self.examples = {name: torch.empty(each.shape, dtype=each.dtype, device=META) for name, each in named.items()}

    def forward(self, *tensors: torch.Tensor) -> Any:
        part = self.part
        given = dict(zip(self.examples, tensors, strict=True))
        own = weights_of(part.network)
        read = set()

        def lend(name: str) -> torch.Tensor:
            if name not in part.weights:  # a block's, which PyTorch 2.11 looks at to describe the block
                return own[name]
            read.add(name)
            self.on_progress(0.3 * len(read) / len(part.weights))
            weight = given[part.prefix + name]
            return weight if weight.dtype == own[name].dtype else weight.to(own[name].dtype)

        with (
            borrowing(part.network, lend),
            PlainForms(),
            ShapesOnly() if torch.jit.is_tracing() else contextlib.nullcontext(),
        ):
            return part.compute({name: given[name] for name in part.inputs})


def _whole(
    spec: GraphSpec, weights: Mapping[str, torch.Tensor], options: Mapping[str, Any], on_progress: OnProgress
) -> _Traced:
    def compute(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return spec.architecture.inside(spec.twin, inputs, {**plain_options(), **options})

    return _Traced(_Part(spec.twin, compute, spec.trace_inputs, spec.dynamic_axes, ["output"], weights), on_progress)


def _block(spec: GraphSpec, kind: Kind, on_progress: OnProgress) -> _Traced:
    inputs = {f"input{index}": example for index, example in enumerate(kind.examples)}
    dynamic = dict(zip(inputs, kind.dynamic, strict=True))
    outputs = [f"output{index}" for index in range(kind.outputs)]
    weights = {name: spec.weights[f"{kind.path}.{name}"] for name in weights_of(kind.block)}
    part = _Part(kind.block, lambda given: kind.run(list(given.values())), inputs, dynamic, outputs, weights, WEIGHT)
    return _Traced(part, on_progress)


class _Cancellable(TorchFunctionMode):
    """The exporter has no callbacks, but most of its time goes into running ops."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))


def _with_dynamo(module: _Traced, opset: int) -> Any:
    import onnx_ir

    part, examples, on_progress = module.part, module.examples, module.on_progress
    shapes = tuple(dict.fromkeys(part.dynamic.get(name, ()), torch.export.Dim.DYNAMIC) for name in examples)
    program = torch.export.export(module, tuple(examples.values()), dynamic_shapes=(shapes,), strict=False)
    with _Cancellable(lambda: on_progress(0.3)):
        converted = torch.onnx.export(
            program,
            input_names=list(examples),
            output_names=part.outputs,
            opset_version=opset,
            custom_translation_table=onnx_forms(),
            optimize=False,
            verbose=False,
        )
    assert converted is not None
    on_progress(0.8)
    converted.optimize()
    graph = converted.model.graph
    for value in list(graph.inputs):
        if not value.uses() and value.name not in part.inputs:
            graph.inputs.remove(value)
    for node in graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return onnx_ir.to_proto(converted.model)


def _with_tracing(module: _Traced, opset: int) -> bytes:
    file, examples, dynamic = io.BytesIO(), module.examples, module.part.dynamic
    torch.onnx.export(
        module,
        tuple(map(placeholder, examples.values())),
        file,  # type: ignore[arg-type]
        dynamo=False,
        input_names=list(examples),
        output_names=["output"],
        dynamic_axes={name: {axis: f"{name}_{axis}" for axis in axes} for name, axes in dynamic.items()},
        opset_version=opset,
    )
    module.on_progress(1.0)
    return file.getvalue()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log every pass, and warn about things that the check against PyTorch covers."""
    loggers = [logging.getLogger(name) for name in ("onnxscript", "onnx_ir", "torch.onnx")]
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"
    # PyTorch's message often names only a symbol. The network's own line shows the op.
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f"{summary} (at `{frames[-1].line}` in {Path(frames[-1].filename).name})" if frames else summary
