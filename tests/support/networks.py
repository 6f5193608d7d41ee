"""Narrow models as people run them: in quantized files, and of networks that arch/ does not declare."""

import os
from pathlib import Path

import filelock

from comfyui_tensorrt_anvil.benchmarks.quantized_weights import block_linears, quantized
from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save

from . import model_folder, run_node


def quantized_checkpoint(kind, form, seed=0):
    path = model_folder("diffusion_models") / f"{kind}-{seed}-{form}.safetensors"
    with filelock.FileLock(Path(os.environ["ANVIL_TEST_BASE"]) / f"{path.name}.lock"):
        return path if path.exists() else save(quantized(random_checkpoint(kind, seed), form), path)


def load_quantized(kind, form, seed=0):
    # Left to itself, ComfyUI widens a plain fp8 file on a device that has room and no fp8 arithmetic.
    weight_dtype = "fp8_e4m3fn" if form == "fp8" else "default"
    return run_node("UNETLoader", unet_name=quantized_checkpoint(kind, form, seed).name, weight_dtype=weight_dtype)


def write_gguf(kind, path, qtype="Q8_0", seed=0):
    """For ComfyUI-GGUF's loader. The gguf package can write Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, but no K-quants."""
    import gguf

    weights, form = random_checkpoint(kind, seed), gguf.GGMLQuantizationType[qtype]
    matrices = {f"{layer}.weight" for layer in block_linears(weights)}
    # The loader only checks that it knows the architecture's name. ComfyUI detects the network from its keys.
    writer = gguf.GGUFWriter(path, "wan" if kind.startswith("wan") else "flux")
    for name, weight in weights.items():
        values = weight.float().numpy()
        if name in matrices and weight.shape[1] % gguf.GGML_QUANT_SIZES[form][0] == 0:
            writer.add_tensor(name, gguf.quants.quantize(values, form), raw_dtype=form)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
