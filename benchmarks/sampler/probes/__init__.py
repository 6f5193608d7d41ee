"""A node pack for the benchmark's server: the strongest peer, and stopwatches around the denoiser."""

from .cuda_graph import CompileInCudaGraph
from .denoiser import TimeDenoiser
from .host import TimeHost
from .kernels import TimeKernels

NODE_CLASS_MAPPINGS = {node.__name__: node for node in (CompileInCudaGraph, TimeDenoiser, TimeHost, TimeKernels)}
