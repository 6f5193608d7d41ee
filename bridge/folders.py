"""Where engines and caches live."""

import os
import re
from pathlib import Path, PurePosixPath

import folder_paths

from ..runtime.cache import DiskCache
from ..runtime.errors import AnvilError, BundleError

_KEY = "tensorrt"
_SUFFIX = ".bundle"
_DEFAULT_CACHE_GB = "32"
_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f\ud800-\udfff]')
_DEVICE_ON_WINDOWS = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\..*)?", re.IGNORECASE)


def export_folder() -> Path:
    return Path(folder_paths.models_dir) / _KEY


def engine_folders() -> list[Path]:
    # Other packs share this key, and extra_model_paths.yaml adds to it.
    extra = folder_paths.folder_names_and_paths.get(_KEY, ([], set()))[0]
    return list(dict.fromkeys([export_folder(), Path(folder_paths.get_output_directory()) / _KEY, *map(Path, extra)]))


def engine_names(suffixes: tuple[str, ...] = (_SUFFIX,)) -> list[str]:
    """Read from the disk each time: ComfyUI's own listing misses a file made within one clock tick of the last."""
    files = (name for folder in engine_folders() for name in folder_paths.recursive_search(str(folder), [".git"])[0])
    return sorted({name.replace(os.sep, "/") for name in files if name.lower().endswith(suffixes)})


def engine_path(name: str, setting: str = "engine_name") -> Path:
    relative = _inside_its_folder(name, setting)
    for folder in engine_folders():
        if os.path.isfile(folder / relative):  # which never raises, whatever the name
            return folder / relative
    raise BundleError(
        f"There is no engine '{name}' in {', '.join(map(str, engine_folders()))}. "
        "Choose one from the list, or make it with AnvilExport."
    )


def engine_name(path: Path) -> str:
    return path.relative_to(export_folder()).as_posix()


def export_target(filename_prefix: str, root: Path | None = None) -> tuple[Path, str]:
    """The folder to write to, and the start of the file's name."""
    root = root or export_folder()
    relative = _inside_its_folder(filename_prefix, "filename_prefix", root.name)
    if forbidden := _FORBIDDEN_ON_WINDOWS.search(filename_prefix):
        raise AnvilError(
            f"filename_prefix {filename_prefix!r} holds {forbidden.group()!r}, which Windows forbids. Remove it."
        )
    folder, start = (relative, "") if filename_prefix.endswith(("/", "\\")) else (relative.parent, relative.name)
    # On every system, so that the workflow and its files can move to Windows. The file's name goes on after `start`.
    for part in (*folder.parts, f"{start}_"):
        if _DEVICE_ON_WINDOWS.fullmatch(part) or part.endswith((".", " ")):
            raise AnvilError(
                f"filename_prefix '{filename_prefix}' holds '{part.removesuffix('_')}'. Windows keeps names such as "
                "CON, NUL and COM1 for devices, and drops a folder's last dot or space. Choose another name."
            )
    return root / folder, start


def checkpoint_paths() -> list[Path]:
    return [
        Path(path)
        for key in ("checkpoints", "diffusion_models")
        for name in folder_paths.get_filename_list_(key)[0]
        for folder in folder_paths.get_folder_paths(key)
        if os.path.isfile(path := os.path.join(folder, name))
    ]


def cache() -> DiskCache:
    limit = os.environ.get("ANVIL_CACHE_GB", _DEFAULT_CACHE_GB)
    try:
        max_bytes = int(float(limit) * 1e9)
    except (ValueError, OverflowError) as error:
        raise AnvilError(f"ANVIL_CACHE_GB is '{limit}'. Set it to a number of gigabytes, such as 2.5.") from error
    return DiskCache(Path(os.environ.get("ANVIL_CACHE_DIR") or export_folder() / ".cache"), max_bytes)


def _inside_its_folder(name: str, setting: str, folder: str = _KEY) -> PurePosixPath:
    # Either slash, so that a workflow saved on Windows runs on Linux.
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ":" in name or any(not part.strip(". ") for part in relative.parts):
        raise AnvilError(f"{setting} '{name}' leaves the {folder} folder. Use a name such as 'sdxl/portraits'.")
    return relative
