"""The pack's errors. Each message gives the cause, the values and the next step."""

from .wording import plain

USE_LESS_MEMORY = "Close other programs, or use a smaller size or batch, with an engine that takes it."
REEXPORT = "Export the model again on this machine."
ACCELERATE_INSTEAD = "put AnvilAccelerate in this node's place"


class AnvilError(RuntimeError):
    """Anything that the pack refuses or fails to do."""

    def __str__(self) -> str:
        return plain(super().__str__())


class BackendError(AnvilError):
    """TensorRT or ONNX Runtime is missing, or reported a failure."""


class CheckError(BackendError):
    """The check against PyTorch failed. Other weights may pass it."""


class BundleError(AnvilError):
    """A file is not a bundle that can be used here."""


class DamagedError(BundleError):
    """A file's bytes are not those that were written."""


class ShortageError(AnvilError):
    """There is too little RAM, VRAM or writable disk space just now."""


class UnsupportedError(AnvilError):
    """PyTorch could run this call, but the engine cannot."""


class PatchedError(UnsupportedError):
    """Another node's code would run inside what an engine computes."""


class NotFiniteError(UnsupportedError):
    """A result holds NaN or infinite values. If it is an engine's, PyTorch's may not."""


class OutOfProfileError(UnsupportedError):
    """A call's size or inputs lie outside what the engine was built for."""

    def __init__(self, message: str, settings: str = "") -> None:
        """`settings` are AnvilExport's, for an engine that takes the call."""
        super().__init__(message)
        self.settings = settings
