"""Which of the functions that a network could reach belong to its traced forward."""

import sys
from types import CodeType, FrameType
from typing import Any

import torch

from ..spec import GraphSpec
from .attention import plain_attention_in, plain_options
from .decompositions import Decompositions


def traced_names(spec: GraphSpec) -> set[str] | None:
    """The names in all code that runs in it, found on `meta`. None if it fails, as another pack's code may there."""
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        ran.add(frame.f_code)

    profiler = sys.getprofile()
    try:
        with torch.inference_mode(False), torch.no_grad(), plain_attention_in(spec.meta_model), Decompositions():
            inputs = spec.inputs_at(spec.profile.opt)
            sys.setprofile(note)
            spec.architecture.traced_forward(spec.meta_model, inputs, plain_options())
    except Exception:
        return None
    finally:
        sys.setprofile(profiler)
    return {name for code in ran for name in code.co_names}
