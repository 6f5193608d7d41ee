"""Converts the partitioned plans of format 1 as they load."""

from collections.abc import Iterator
from typing import Any

from ..dtypes import named_dtype
from ..engine import CONSTANT, Backend, Plan, ShapeRange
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
    import onnx_ir as ir
    from onnx_ir.tensor_adapters import from_torch_dtype

    listing, tape = json_in(plan[LISTING]), ir.tape.Tape()
    values: dict[str, Any] = {"": None}
    values |= {
        name: tape.initializer(ir.tensor(each, name=name)) for name, each in part_of_plan(plan, CONSTANT).items()
    }
    ranges = {name: ShapeRange(*map(tuple, each["shapes"])) for name, each in listing["inputs"].items()}
    for name, each in listing["inputs"].items():
        shape = ir.Shape([low if low == high else None for low, _, high in zip(*ranges[name], strict=True)])
        values[name] = ir.val(name, from_torch_dtype(named_dtype(each["dtype"])), shape)
    for node in listing["nodes"]:
        given = [values[name] for name in node["inputs"]]
        if node["operator"] == "Gemm":
            made = [_batched_matmul(tape, *given, **node["settings"])]
        else:
            made = tape.op_multi_out(node["operator"], given, node["settings"], num_outputs=len(node["outputs"]))
        for name, value in zip(node["outputs"], made, strict=True):
            values[name], value.name = value, name
    inputs, outputs = ([values[name] for name in listing[side]] for side in ("inputs", "outputs"))
    graph = ir.Graph(
        inputs, outputs, nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 23}, name="g"
    )
    onnx = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    return backend.build(
        onnx, {name: each for name, each in ranges.items() if each.min != each.max}, {}, (), ignore_progress
    )


def _batched_matmul(tape: Any, rows: Any, matrix: Any, bias: Any = None, *, transB: int = 0, **settings: Any) -> Any:
    """After a call with one row, TensorRT-RTX 1.4 computes only the first row of a Gemm."""
    if not settings.items() <= {"transA": 0, "alpha": 1, "beta": 1}.items():
        raise ValueError(f"it has a Gemm with {settings}")
    axis = tape.op("Constant", [], {"value_ints": [1]})
    matrix = tape.op("Transpose", [matrix], {"perm": [1, 0]}) if transB else matrix
    made = tape.op("Squeeze", [tape.op("MatMul", [tape.op("Unsqueeze", [rows, axis]), matrix]), axis])
    return made if bias is None else tape.op("Add", [made, bias])
