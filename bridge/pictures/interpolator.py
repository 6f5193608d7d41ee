"""What AnvilAccelerateInterpolator does: RIFE or FILM on engines, in a loop that copies each frame once."""

import itertools
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.ldm.common_dit import pad_to_patch_size
from comfy_api.latest import io

from ...arch.units import interpolator_units
from ...runtime.backends.choice import AUTO
from ..accelerate.accelerator import PYTORCH, backend_beside_weights, stops_at
from ..accelerate.compiler import TOO_LITTLE_MEMORY
from ..accelerate.network import NOT_FINITE, Engines
from ..accelerate.unit import require_engines
from ..feedback import announce
from ..unsupported import OUR_KEY

_NODE, _INPUTS = "FrameInterpolate", ("interp_model", "images", "multiplier")


def accelerate_interpolator(patcher: Any, backend: str = AUTO, on_unsupported: str = PYTORCH) -> Any:
    if not interpolator_units(getattr(patcher, "model", None)):
        announce("This model is not ComfyUI's own RIFE or FILM, so it passes through unchanged.")
        return patcher
    clone = patcher.clone()
    # All frames of a clip have one size, so each size gets engines of its own.
    opened = backend_beside_weights(patcher, backend)
    clone.set_attachments(OUR_KEY, Interpolator(opened, stops_at(on_unsupported), static=True, whole=True))
    _take_over_the_loop()
    return clone


class Interpolator(Engines):
    def interpolate(self, patcher: Any, images: torch.Tensor, multiplier: int) -> torch.Tensor | None:
        """None if PyTorch must do it."""
        memory, count = comfy.model_management, (len(images) - 1) * multiplier + 1
        memory.load_models_gpu([patcher], patcher.model.memory_used_forward(images.shape, patcher.model_dtype()))
        dtype, device = memory.intermediate_dtype(), memory.intermediate_device()
        result = torch.empty(count, *images.shape[1:], dtype=dtype, device=device)
        bar, total = comfy.utils.ProgressBar(count - len(images)), torch.zeros((), device=patcher.load_device)
        with self.reporting() as report, self.running(interpolator_units(patcher.model), images.shape[1:3]):
            try:
                for index, frame in _a_step_behind(_new_frames(patcher, images, multiplier, total)):
                    result[index] = frame
                    if index % multiplier == 1:
                        result[index - 1].copy_(images[index // multiplier]).clamp_(0, 1)
                    bar.update(1)
            except memory.OOM_EXCEPTION:  # ComfyUI's own loop has a slower way that needs less
                self.give_up("this clip", TOO_LITTLE_MEMORY)
                return None
            if self.stops:
                require_engines(report)
            if not total.isfinite() and images.isfinite().all():
                self.give_up("this clip", NOT_FINITE)
                return None
        result[-1].copy_(images[-1]).clamp_(0, 1)
        return result


def _new_frames(patcher: Any, images: torch.Tensor, multiplier: int, total: torch.Tensor) -> Iterator[Any]:
    """As ComfyUI's node makes them, but one at a time, so that all multipliers share the engines."""
    network, device, dtype = patcher.model, patcher.load_device, patcher.model_dtype()
    (height, width), align = images.shape[1:3], getattr(network, "pad_align", 1)
    times = [step / multiplier for step in range(1, multiplier)]

    def prepared(image: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if image.is_cpu:  # through pinned RAM, so that the host need not wait for the GPU
            image = torch.empty(image.shape, dtype=dtype, pin_memory=device.type == "cuda").copy_(image)
        frame = image.to(device, dtype, non_blocking=True).movedim(-1, 1)
        frame = pad_to_patch_size(frame, (align, align), padding_mode="reflect")
        network._build_warp_grids(*frame.shape[2:], frame.device)
        return frame, network.extract_features(frame)

    for pair, ((first, before), (second, after)) in enumerate(itertools.pairwise(map(prepared, images.split(1)))):
        cache = {"img0": before, "img1": after}
        if hasattr(network, "forward_multi_timestep"):
            frames = network.forward_multi_timestep(first, second, times, cache=cache).split(1)
        else:
            frames = (network(first, second, timestep=torch.full_like(first[:, :1], t), cache=cache) for t in times)
        for index, frame in enumerate(frames, pair * multiplier + 1):
            total += frame.sum(dtype=torch.float32)
            yield index, frame[0, :, :height, :width].movedim(0, -1).clamp(0, 1).contiguous()


def _a_step_behind(frames: Iterator[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, torch.Tensor]]:
    """In RAM. The GPU works on the next frame while the host stores this one."""
    sent = (
        (
            index,
            frame.to("cpu", non_blocking=True),
            frame.is_cuda and torch.cuda.current_stream(frame.device).record_event(),
        )
        for index, frame in frames
    )
    for (index, frame, arrival), _ in itertools.pairwise(itertools.chain(sent, [(0, torch.empty(0), None)])):
        if arrival:
            arrival.synchronize()
        yield index, frame


def _take_over_the_loop() -> None:
    """That of ComfyUI's node spends longer on copies than the engines take. Other models' calls stay as they are."""
    import nodes

    node = nodes.NODE_CLASS_MAPPINGS[_NODE]
    if hasattr(own := node.execute.__func__, OUR_KEY):
        return

    def execute(cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_INPUTS, args, strict=False)) | kwargs
        patcher, images, multiplier = map(given.__getitem__, _INPUTS)
        interpolator = getattr(patcher, "attachments", {}).get(OUR_KEY)
        if not isinstance(interpolator, Interpolator) or len(images) < 2 or multiplier < 2:
            return own(cls, *args, **kwargs)
        if unknown := given.keys() - _INPUTS:
            with interpolator.reporting():
                interpolator.give_up("this clip", f"The pack does not know the input {min(unknown)}. Update the pack.")
        elif (result := interpolator.interpolate(patcher, images, multiplier)) is not None:
            return io.NodeOutput(result)
        return own(cls, *args, **kwargs)

    setattr(execute, OUR_KEY, True)
    node.execute = classmethod(execute)
