"""Says so when an engine may be slower than PyTorch because it was tuned for another size."""

from ..arch.base import Architecture
from ..arch.unet import UNet
from ..runtime.engine import Backend
from ..runtime.profile import Profile, Size

# Of all rows. Up to here PyTorch waits for the host, and even general kernels keep up with it.
_MOST_PIXELS = 2 * 1536 * 1536


def untuned_notice(architecture: Architecture, backend: Backend, profile: Profile, size: Size, remedy: str) -> str:
    """Empty for any other call."""
    tuned, rows = profile.opt, min(max(size.rows, profile.min.rows), profile.max.rows)
    is_tuned = (rows, size.width, size.height) == (tuned.rows, tuned.width, tuned.height)
    has_general_kernels = backend.favours_fixed_shapes and type(architecture) is UNet and not is_tuned
    if not has_general_kernels or size.rows * size.width * size.height <= _MOST_PIXELS:
        return ""
    return (
        f"The engine is tuned for {tuned.rows} rows of {tuned.width}x{tuned.height}, so {size.rows} of "
        f"{size.width}x{size.height} run on general kernels, which can be slower than PyTorch. {remedy}"
    )
