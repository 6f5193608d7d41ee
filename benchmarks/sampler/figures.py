"""Reading figures out of results in which any of them may be missing."""

from typing import Any

from .entries import COMPILE_GRAPH, VARIANTS

Data = dict[str, Any]


def figure(model: Data, variant: str, *path: str) -> Any:
    """None if it has not been measured."""
    found = model["variants"].get(variant)
    for key in path:
        found = None if found is None else found.get(key)
    return found


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


def difference(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def variant_title(data: Data, variant: str) -> str:
    without_graph = variant == COMPILE_GRAPH and data["machine"]["gpu"] is None
    return "torch.compile, static shapes, no CUDA graph" if without_graph else VARIANTS[variant]


def model_title(model: Data) -> str:
    subject = model["subject"]
    clip = f", {subject['frames']} frames" if subject["frames"] > 1 else ""
    return f"{subject['title']}{', narrow' if subject['narrow'] else ''}, {subject['width']}x{subject['height']}{clip}"


def hardware(data: Data) -> str:
    machine = data["machine"]
    return str(machine["gpu"] or f"No GPU: ONNX Runtime, not TensorRT, on {machine['cpu']}")


def weights(model: Data) -> str:
    return "the checkpoint's weights" if model["subject"]["checkpoint"] else "random weights"
