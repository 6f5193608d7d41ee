"""A bare plan does not say what its UNet predicts, and the wrong guess gives noise. One call shows it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..runtime.errors import UnsupportedError
from ..runtime.splitter import Call, take_rows

_NOISIEST_TIMESTEP, _LATENT_CHANNELS = 999, 4
# There the input is almost all noise, so a prediction of noise has a cosine near 1 with it, and any other near 0.
_LEAST_COSINE = 0.6


class PredictionCheck:
    def __init__(self, model: Any, assumes_noise: bool, file_name: str) -> None:
        """`model` is ComfyUI's model object, which samples as the loader's model_type has it."""
        self._model, self._assumed = weakref.proxy(model), model.model_sampling
        self._assumes_noise, self._file_name = assumes_noise, file_name
        self._predicts_noise: bool | None = None

    def require_match(self, run: Callable[[Call], torch.Tensor], call: Call) -> None:
        if self._model.model_sampling is not self._assumed:  # a ModelSampling node has said what it is
            return
        if self._predicts_noise is None:
            self._predicts_noise = _predicts_noise(run, take_rows(call, [0]))
        if self._predicts_noise and not self._assumes_noise:
            raise UnsupportedError(
                f"{self._file_name} predicts noise, but its model_type is sampled with v-prediction, which would give "
                "a wrong picture. Add a ModelSamplingDiscrete node after the loader, with `sampling` at eps."
            )
        if self._assumes_noise and not self._predicts_noise:
            raise UnsupportedError(
                f"{self._file_name} does not predict noise, as its model_type assumes, so the picture would be noise. "
                "Add a ModelSamplingDiscrete node after the loader, with `sampling` at v_prediction and `zsnr` as "
                "the model's page says. For Playground 2.5 or CosXL, add ModelSamplingContinuousEDM instead."
            )


def _predicts_noise(run: Callable[[Call], torch.Tensor], row: Call) -> bool:
    """With the row's own prompt, and its own image if it is an inpainting model's."""
    x = row["x"].clone()
    noise = x[:, :_LATENT_CHANNELS]
    noise.copy_(torch.randn(noise.shape, generator=torch.Generator().manual_seed(0)))
    output = run({**row, "x": x, "timestep": torch.full_like(row["timestep"], _NOISIEST_TIMESTEP)})
    return bool(torch.cosine_similarity(output.flatten().float(), noise.flatten().float(), dim=0) > _LEAST_COSINE)
