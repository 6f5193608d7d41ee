"""The checkpoint that a Reforge bundle was exported from, which has the weights that a LoRA is added to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import comfy.model_detection
import comfy.utils
import torch

from ..bridge import folders
from ..bridge.load.placeholders import Placeholder
from ..export.meta_model import META
from ..export.weights.sources import PREFIX
from ..runtime.bundle.legacy import LegacyFile
from ..runtime.errors import UnsupportedError
from .kinds import without_network

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Source:
    path: Path
    layouts: Weights  # on `meta`, by state-dict name

    def weights(self) -> Weights:
        """Mapped from the file."""
        with _reading(self.path):
            return _network_weights(*_detect(self.path))


def open_source(file: LegacyFile) -> tuple[Source, Any]:
    """Also ComfyUI's model object for it, without a network. An UnsupportedError says why there is none."""
    if not file.weight_map or not file.source_model:
        raise UnsupportedError("it has no weight map" if not file.weight_map else "it does not name its checkpoint")
    path = _find(file.source_model)
    with _reading(path):
        config, checkpoint, prefix = _detect(path)
        model = without_network(config, checkpoint, prefix)
        weights = _network_weights(config, checkpoint, prefix)
    for key, (_, shape, transposed) in file.weight_map.items():
        weight = weights.get(key.removeprefix(PREFIX))
        # The exporter may have given a weight axes of length one, as it does a GroupNorm's.
        lengths = tuple(length for length in (shape[::-1] if transposed else shape) if length != 1)
        if weight is not None and weight.squeeze().shape != lengths:
            raise UnsupportedError(f"{path} is not its checkpoint, as '{key}' has the shape {list(weight.shape)} there")
    layouts: Weights = {
        name: Placeholder.of(name, torch.empty(weight.shape, dtype=weight.dtype, device=META))
        for name, weight in weights.items()
    }
    if not any(PREFIX + name in file.weight_map for name in layouts):
        raise UnsupportedError(f"{path} is not its checkpoint, as they have no weight in common")
    return Source(path, layouts), model


def _find(recorded: str) -> Path:
    """Only in ComfyUI's model folders: the path comes from the file, and from another machine."""
    parts = PureWindowsPath(recorded).parts[::-1]  # which splits at either slash

    def shared_parts(path: Path) -> int:
        pairs = enumerate(zip(path.parts[::-1], parts, strict=False))
        return next((count for count, (ours, theirs) in pairs if ours != theirs), len(parts))

    name = f"{PureWindowsPath(recorded).name!r:.200}"
    path = max(folders.checkpoint_paths(), key=shared_parts, default=None)
    if path is None or not parts or not shared_parts(path):
        raise UnsupportedError(f"its checkpoint {name} is in neither checkpoints nor diffusion_models")
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise UnsupportedError(f"its checkpoint {name} is a pickle, and a file's word is not enough to open one")
    return path


def _detect(path: Path) -> tuple[Any, Weights, str]:
    checkpoint, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(checkpoint)
    if not any(key.startswith(prefix) for key in checkpoint):
        prefix = ""
    config = comfy.model_detection.model_config_from_unet(checkpoint, prefix, metadata=metadata)
    if config is None:
        raise ValueError("it is not a model in ComfyUI's own layout")
    return config, checkpoint, prefix


def _network_weights(config: Any, checkpoint: Weights, prefix: str) -> Weights:
    stored = {key.removeprefix(prefix): weight for key, weight in checkpoint.items() if key.startswith(prefix)}
    return dict(config.process_unet_state_dict(stored))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ComfyUI's detection fails in many ways on a file that it does not expect
        raise UnsupportedError(f"the checkpoint {path} cannot be read ({error!r:.200})") from error
