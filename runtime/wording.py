"""Words and figures as the user should read them."""

import re

_TITLES = {
    "AnvilAccelerate": "Accelerate Model",
    "AnvilAccelerateVAE": "Accelerate VAE",
    "AnvilAccelerateUpscaler": "Accelerate Upscale Model",
    "AnvilAccelerateInterpolator": "Accelerate Frame Interpolation",
    "AnvilExport": "Export Engine",
    "AnvilExportVAE": "Export VAE Engines",
    "AnvilLoad": "Load Engine",
    "AnvilLoadVAE": "Load VAE Engines",
}
# An id in a path or a file's name stays. A name may have spaces, so any clause that leads to a suffix counts.
_IN_NO_NAME = r"(?!(?:(?![.,:;] ).){0,255}\.(?:(?:vae)?bundle|engine|rtxplan|safetensors|ckpt)\b)"
_ID_OR_SETTING = re.compile(rf"(?<![\w/\\'])(Anvil[A-Za-z]+)(?![\w/\\-]|\.\w){_IN_NO_NAME}|`([a-z_]+)`")


def plain(text: str) -> str:
    """Messages are written with node ids and `settings`. The screen has titles, and shows no Markdown."""
    return _ID_OR_SETTING.sub(lambda found: found[2] or _TITLES.get(found[1], found[1]), text)


def size_text(size_bytes: float) -> str:
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:.1f} GB"
    return f"{size_bytes / 1e6:.0f} MB" if size_bytes >= 1e6 else f"{max(size_bytes, 0) / 1e3:.0f} kB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(round(seconds * 1e3), 1)} ms"
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{round(seconds) // 60} min {round(seconds) % 60} s"
