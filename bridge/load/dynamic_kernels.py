"""Says so when an engine may be slower than PyTorch because it was built for another size."""

from ...arch.base import Architecture
from ...arch.unet import UNet
from ...runtime.engine import Backend
from ...runtime.profile import Profile, Size
from ...runtime.splitter import plan_chunks

# Of all rows. Up to here PyTorch waits for the host, and even dynamic-shape kernels keep up with it.
_MOST_PIXELS = 2 * 1536 * 1536


def dynamic_kernels_notice(architecture: Architecture, backend: Backend, profile: Profile, size: Size) -> str:
    """Empty for any other call."""
    is_large = size.rows * size.width * size.height > _MOST_PIXELS
    if not (is_large and backend.has_static_kernels and type(architecture) is UNet):
        return ""
    tuned, chunks = profile.opt, plan_chunks(size.rows, profile.min.rows, profile.max.rows)
    launched = {(max(rows, profile.min.rows), size.width, size.height) for rows in chunks}
    if launched == {(tuned.rows, tuned.width, tuned.height)}:
        return ""
    return (
        f"The engine was built at {_label(tuned)}, so a call at {_label(size)} runs on dynamic-shape kernels, "
        "which can be slower than PyTorch. Export an engine for this size."
    )


def _label(size: Size) -> str:
    return f"{size.width}x{size.height} with a batch of {size.rows}"
