"""Finds the model that an engine was exported from."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import comfy.sd
import torch

from ...export.weights.sources import model_weights
from ...refit.base_weights import BaseWeights
from ...refit.fingerprint import files_with_fingerprint
from ...runtime.bundle.model import Bundle
from ...runtime.dtypes import named_dtype
from ...runtime.errors import AnvilError
from .. import folders

Getters = Mapping[str, Callable[[], torch.Tensor]]


def base_weights(bundle: Bundle, dtypes: Mapping[str, torch.dtype], connected: Any | None) -> BaseWeights:
    """`connected` is the MODEL on the `model` input. Without one, the checkpoint is looked for when first needed."""
    model_dtype = named_dtype(bundle.manifest.source["dtype"])
    find = functools.cache(lambda: _load_checkpoint(bundle, model_dtype))

    def open_source() -> Getters:
        weights = model_weights(find() if connected is None else connected)
        return {name: functools.partial(weights[name].unpatched, dtypes[name]) for name in dtypes if name in weights}

    return BaseWeights(bundle, open_source, "The checkpoint found" if connected is None else "The connected `model`")


def _load_checkpoint(bundle: Bundle, dtype: torch.dtype) -> Any:
    source = bundle.manifest.source
    paths = folders.checkpoint_paths()
    # A file with edited metadata has a new fingerprint but often the old name. Its weights are proven either way.
    candidates = (
        [*files_with_fingerprint(paths, source["fingerprint"]), *(p for p in paths if p.name == source["name"])]
        if source["fingerprint"]
        else []
    )
    if not candidates:
        raise AnvilError(
            f"To be patched or read, {bundle.path.name} needs the weights of "
            f"{source['name'] or 'the model it was exported from'}, "
            "and no file in the checkpoints or diffusion_models folders matches it. "
            "Put that file back under any name, "
            "or load the engine with AnvilLoad, and give its `model` input that model."
        )
    options = {"dtype": dtype, "offload_device": torch.device("cpu")}
    return comfy.sd.load_diffusion_model(str(candidates[0]), model_options=options)
