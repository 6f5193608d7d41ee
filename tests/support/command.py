"""Runs trt-anvil in this process."""

import contextlib
import io
import json
import sys

from comfy.cli_args import args

from comfyui_tensorrt_anvil import cli


def trt_anvil(*arguments):
    """The exit code and standard output, which is parsed if it is JSON."""
    flags, path = dict(vars(args)), list(sys.path)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(list(map(str, arguments)))
    finally:
        # The command sets ComfyUI up for itself, which later tests must not see.
        vars(args).update(flags)
        sys.path[:] = path
    return status, json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()
