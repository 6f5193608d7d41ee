"""Time, error and VRAM of a KSampler in a real server: in PyTorch, behind AnvilAccelerate and behind AnvilLoad."""

import argparse
import functools
import time

from . import prompts
from .server import Prompt, Server
from .vram import VramMeter
from .workbench import Workbench, model_options, polling, sample, workbench

_STEPS, _RUNS = 20, 3


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-routes", description=__doc__)
    model_options(parser, "sdxl", narrow=False)
    parser.add_argument("--routes", nargs="+", choices=["accelerate", "load"], default=["accelerate", "load"])
    parser.add_argument("--shapes", choices=["any", "exact"], default="any", help="AnvilAccelerate's setting")
    options = parser.parse_args(arguments)
    with workbench(options) as bench:
        from ..export.validate import relative_error

        meter = VramMeter()
        with bench.server() as server:
            print(f"{_STEPS} steps with CFG at {bench.pixels}x{bench.pixels}; median of {_RUNS} runs")
            print("Route       first run  sampler  speed   error  peak VRAM  in the first run", flush=True)
            results, vram = {}, functools.partial(meter.read, server.process.pid)
            for route in ("pytorch", *options.routes):
                graph = _graph(server, bench, route, options.shapes)
                with polling(vram) as first_readings:
                    first = server.run({**graph, **prompts.sampling("model", bench.pixels, bench.pixels, _RUNS + 1)})
                _unload(server)
                with polling(vram) as readings:
                    result = results[route] = sample(server, graph, bench.pixels, _STEPS, _RUNS)
                speed = results["pytorch"].seconds / result.seconds
                error = relative_error(result.latent, results["pytorch"].latent)
                first_seconds = sum(first.seconds.values())
                print(
                    f"{route:<10} {first_seconds:8.1f} s {result.seconds:6.2f} s {speed:5.2f}x {error:7.4f} "
                    f"{max(readings) / 1e9:7.2f} GB {max(first_readings) / 1e9:14.2f} GB",
                    *result.said[-1:],
                    flush=True,
                )
                _unload(server)
                print(f"{'':<10} unloaded: {vram() / 1e9:.2f} GB", flush=True)
    return 0


def _graph(server: Server, bench: Workbench, route: str, shapes: str) -> Prompt:
    loader = prompts.unet_loader(bench.checkpoint.name)
    if route == "pytorch":
        return {"model": loader}
    if route == "accelerate":
        settings = {"shapes": shapes, "on_unsupported": "error"}
        return {"loader": loader, "model": prompts.node("AnvilAccelerate", model=("loader", 0), **settings)}
    exported = server.run(prompts.export(bench.checkpoint.name, bench.pixels, bench.pixels))
    print(f"{'':<10} export: {exported.seconds['export']:.0f} s. {exported.texts['export'][-1]}", flush=True)
    _unload(server)
    return {"model": prompts.node("AnvilLoad", engine_name=exported.outputs["export"]["text"][0])}


def _unload(server: Server) -> None:
    server.request("/free", {"unload_models": True})
    time.sleep(2)  # the server answers before it has done it
