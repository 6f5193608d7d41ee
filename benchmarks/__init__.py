"""The demo and the benchmarks, and the real ComfyUI and random models that they and the tests run on."""
