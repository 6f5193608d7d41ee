"""Which of the functions that a network could reach belong to its traced forward."""

import sys
from types import CodeType, FrameType
from typing import Any

import torch

from .graph import GraphSpec
from .plain_attention import plain_attention_in, plain_options
from .plain_forms import PlainForms


def traced_names(spec: GraphSpec) -> set[str] | None:
    """The names in all code that runs in it, found on `meta`. None if it fails, as another pack's code may there."""
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        ran.add(frame.f_code)

    profiler = sys.getprofile()
    try:
        with torch.inference_mode(False), torch.no_grad(), plain_attention_in(spec.twin), PlainForms():
            inputs = spec.inputs_at(spec.profile.opt)
            sys.setprofile(note)
            spec.architecture.inside(spec.twin, inputs, plain_options())
    except Exception:
        return None
    finally:
        sys.setprofile(profiler)
    return {name for code in ran for name in code.co_names}
