"""Blocks that keep something from one call to the next, as functions that keep nothing and so can be traced."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_PAST_FRAMES = 2  # that a causal convolution reads
_HALO = 2  # the rows that two 3x3 convolutions read beyond their own
_LARGE_FRAME = 2**25  # in values


class Adapter(nn.Module):
    """`forward` is the function. `call` stands for the block's own, and has `compiled` stand for `forward`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def call(self, compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class WanResidualBlock(Adapter):
    """Its two convolutions keep their last frames in a list that all blocks share."""

    def __init__(self, block: Any, is_clip: bool) -> None:
        super().__init__(block)
        self._is_clip = is_clip

    def forward(self, x: torch.Tensor, past: tuple[Any, ...] | None) -> Any:
        cache = None if past is None else list(past)
        return self.block.forward(x, cache, [0]), cache

    def call(self, compiled: Any, x: torch.Tensor, feat_cache: Any = None, feat_idx: Any = None, **_: Any) -> Any:
        if feat_cache is None or not self._is_clip:
            return self._still(lambda part: compiled(_channels_last(part), None)[0], x)
        own = slice(feat_idx[0], feat_idx[0] + 2)
        if feat_cache[own.start] is None:  # a clip's first frame is not worth engines of its own
            return self.block.forward(_channels_last(x), feat_cache, feat_idx)
        feat_idx[0], height = own.stop, x.shape[3]
        # An engine holds the old frames and the new at once, so whole large ones would take more VRAM than in PyTorch.
        top = (height + 1) // 2 if x[:, :, 0].numel() > _LARGE_FRAME and height > 2 * _HALO else 0
        rows = [slice(top + _HALO), slice(-top - _HALO, None)] if top else [slice(None)]
        feat_cache[own] = [each if type(each) is list else [each[..., r, :] for r in rows] for each in feat_cache[own]]
        (first, second), made = feat_cache[own], []
        for index, some in enumerate(rows):
            given = (
                _joined(x[..., some, :]) if top else _channels_last(x),
                (_as_past(first[index]), _as_past(second[index])),
            )
            part, (first[index], second[index]) = compiled(*given)
            made.append(part)
            del given
        return _joined(made[0][..., :top, :], made[1][..., top - height :, :]) if top else made[0]

    def _still(self, run: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Any:
        """Newer blocks loop over strips, which would be traced for each size. Twice divided, a part is one strip."""
        if (in_strips := getattr(inspect.getmodule(self.block), "strip_apply", None)) is None:
            return run(x)
        return in_strips(functools.partial(in_strips, run, halo=_HALO), x, halo=_HALO)


class LtxResidualBlock(Adapter):
    """It and its two convolutions each keep the frames that wait for the next chunk, by thread."""

    def forward(self, x: torch.Tensor, states: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        thread, owners = threading.get_ident(), self._owners()
        before = [each.temporal_cache_state for each in owners]
        try:
            for owner, state in zip(owners, states, strict=True):
                owner.temporal_cache_state = {} if state is None else {thread: state}
            made = self.block.forward(x, *args, **kwargs), [each.temporal_cache_state.get(thread) for each in owners]
        finally:
            for owner, table in zip(owners, before, strict=True):
                owner.temporal_cache_state = table
        # A trace would leave channels last. That slows PyTorch's steps between the blocks, which no trial times.
        return made if type(x) is torch.Tensor else tree_map_only(torch.Tensor, torch.Tensor.contiguous, made)

    def call(self, compiled: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        thread, tables = threading.get_ident(), [each.temporal_cache_state for each in self._owners()]
        x, states = compiled(x, tuple(each.get(thread) for each in tables), *args, **kwargs)
        for table, state in zip(tables, states, strict=True):
            table.update({} if state is None else {thread: state})
        return x

    def _owners(self) -> tuple[Any, ...]:
        return self.block, self.block.conv1, self.block.conv2


class FilmFlow(Adapter):
    """It is handed a method of the network, which reads the network's grids."""

    network: Any

    def __init__(self, network: Any) -> None:
        super().__init__(network.predict_flow)
        vars(self)["network"] = network  # not as a child, as its other layers are not this block's work

    def forward(self, first: Any, second: Any) -> Any:
        return self.block.forward(first, second, self.network.warp)

    def call(self, compiled: Any, first: Any, second: Any, warp: Any) -> Any:
        return compiled(first, second)


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    """The layout in which a GPU convolves. The steps between the blocks keep it."""
    return x.contiguous(memory_format=torch.channels_last_3d)


def _joined(*parts: torch.Tensor) -> torch.Tensor:
    """One above the other, channels last. Frame by frame, as only contiguous pieces are copied at full speed."""
    clips, channels, frames, _, width = parts[0].shape
    pieces = [part[n, :, t].movedim(0, -1) for n in range(clips) for t in range(frames) for part in parts]
    return torch.cat(pieces).view(clips, frames, -1, width, channels).movedim(-1, 1)


def _as_past(frames: torch.Tensor) -> torch.Tensor:
    """With the zeros that the convolution would add, so that a clip's second chunk is like the later ones."""
    lacking = _PAST_FRAMES - frames.shape[2]
    return _channels_last(functional.pad(frames, (0, 0, 0, 0, lacking, 0)) if lacking else frames)
