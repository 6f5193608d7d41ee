"""Inputs that several nodes have."""

from comfy_api.latest import io

from ..bridge.accelerate.accelerator import ERROR, PYTORCH
from ..bridge.settings import INT8_PRECISION, PRECISIONS
from ..runtime.backends.choice import AUTO, BACKEND_NAMES

CATEGORY = "TensorRT"


def choice(name: str, options: list[str], tooltip: str, advanced: bool = True) -> io.Combo.Input:
    return io.Combo.Input(name, options=options, default=options[0], optional=True, advanced=advanced, tooltip=tooltip)


def backend_input() -> io.Combo.Input:
    return choice(
        "backend",
        list(BACKEND_NAMES),
        f"{AUTO} takes an installed TensorRT that supports the GPU, or ONNX Runtime when ComfyUI runs on the CPU.",
    )


def on_unsupported_input() -> io.Combo.Input:
    return choice(
        "on_unsupported",
        [PYTORCH, ERROR],
        f"{PYTORCH}: a block whose engines fail or are slower runs in PyTorch, and the node says why. "
        f"{ERROR}: a failure stops the prompt, and slower engines are used too.",
    )


def precision_input(exports: bool = False) -> io.Combo.Input:
    return choice(
        "precision",
        [name for name in PRECISIONS if exports or name != INT8_PRECISION],
        f"{AUTO} computes in the dtype that ComfyUI chose for the model. fp8 halves a transformer's VRAM on an RTX 40 "
        "series GPU or newer, and changes the picture slightly." + " int8 keeps an int8 file's own weights." * exports,
    )
