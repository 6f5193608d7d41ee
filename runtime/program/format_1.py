"""Converts the partitioned plans of format 1 as they load."""

from collections.abc import Iterator
from typing import Any

from ..dtypes import named_dtype
from ..engine import CONSTANT, Backend, Plan, ShapeRange
from ..onnx_writer import OnnxWriter
from ..progress import ignore_progress
from .stored import Step, StoredProgram, json_in, part_of_plan

PROGRAM = "program"
LISTING = "listing"  # in place of a subgraph's plan: its ONNX nodes, as JSON


def converted(data: Any) -> StoredProgram:
    inputs, steps = dict.fromkeys(data["inputs"]), []
    for step in data["steps"]:
        values = [{"value": name} for name in step["inputs"]]
        if "piece" in step:
            steps.append(Step(int(step["piece"]), values, step["outputs"]))
        elif "factors" in step:
            steps += _linear(values, **step)
        else:
            steps.append(Step("attention", [*values, step["scale"]], step["outputs"]))
    return StoredProgram(inputs, steps)


def _linear(
    values: list[Any], outputs: list[str], factors: int, axes: int, channels: list[int], gelu: str | None, **_: Any
) -> Iterator[Step]:
    """Some channels of a layer, on several values side by side."""
    (result,), (start, stop) = outputs, channels
    parts = [{"value": f"{result}/{index}"} for index in range(len(values))]
    for index, (value, part) in enumerate(zip(values, parts, strict=True)):
        op, args = ("flatten", [axes - 1]) if index < factors else ("narrow", [0, start, stop - start])
        yield Step(op, [value, *args], [part["value"]])
    if factors > 1:
        yield Step("cat", [parts[:factors], -1], [parts[0]["value"]])
    yield Step("linear", [parts[0], *parts[factors:]], [result])
    if gelu is not None:
        yield Step("aten.gelu.default", [{"value": result}], [result], {"approximate": gelu})


def built_listing(plan: Plan, backend: Backend) -> Plan:
    import onnx.shape_inference

    listing, writer = json_in(plan[LISTING]), OnnxWriter()
    values = {name: writer.constant(each.tolist(), each.dtype) for name, each in part_of_plan(plan, CONSTANT).items()}
    ranges = {name: ShapeRange(*map(tuple, each["shapes"])) for name, each in listing["inputs"].items()}
    for name, each in listing["inputs"].items():
        shape = [low if low == high else None for low, _, high in zip(*ranges[name], strict=True)]
        values[name] = writer.input(name, shape, named_dtype(each["dtype"]))
    for node in listing["nodes"]:
        given = [values[name] if name else None for name in node["inputs"]]
        if node["operator"] == "Gemm":
            made = [_batched_matmul(writer, *given, **node["settings"])]
        else:
            made = writer.tape.op_multi_out(node["operator"], given, node["settings"], num_outputs=len(node["outputs"]))  # type: ignore[assignment]
        values.update(zip(node["outputs"], made, strict=True))
    for name in listing["outputs"]:
        writer.output(name, values[name], None, None)
    ranged = {name: each for name, each in ranges.items() if each.min != each.max}
    typed = onnx.shape_inference.infer_shapes(writer.serialized())  # TensorRT must be told the outputs' dtypes
    return backend.build(typed.SerializeToString(), ranged, {}, (), ignore_progress)


def _batched_matmul(
    writer: OnnxWriter, rows: Any, matrix: Any, bias: Any = None, *, transB: int = 0, **settings: Any
) -> Any:
    """After a call with one row, TensorRT-RTX 1.4 computes only the first row of a Gemm."""
    if not settings.items() <= {"transA": 0, "alpha": 1, "beta": 1}.items():
        raise ValueError(f"it has a Gemm with {settings}")
    op, axis = writer.op, writer.constant([1])
    matrix = op("Transpose", matrix, perm=[1, 0]) if transB else matrix
    made = op("Squeeze", op("MatMul", op("Unsqueeze", rows, axis), matrix), axis)
    return made if bias is None else op("Add", made, bias)
