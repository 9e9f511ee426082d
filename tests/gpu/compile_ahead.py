"""Compiles the Triton kernels as the back end launches them, for the GPU named on the command line.

It is a program of its own, because nothing compiles in a process where Triton's interpreter is on.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from engine.kernels.gpu.step import pack, unpack
from engine.kernels.gpu.triton_backend import TritonBackend
from engine.kernels.gpu.triton_scaled import scaled_linear
from engine.kernels.interface import AttentionLayer
from engine.kernels.quantization import Scaled
from engine.kernels.reference import token_major
from engine.kv_cache import KvCache
from tests.gpu.test_attention import describe, shape_of

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
TYPES |= {torch.uint8: "u8", torch.float8_e4m3fn: "fp8e4nv"}
MODELS = [
    (torch.bfloat16, {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}),
    (torch.float16, {"num_heads": 7, "num_kv_heads": 1, "head_size": 256, "soft_cap": 50.0, "has_sinks": True}),
    (torch.float32, {"num_heads": 2, "num_kv_heads": 2, "head_size": 80}),
]


def compile_instead(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {each.name: values[each.name] for each in kernel.params if each.is_constexpr}
    pointers = {name: "*" + TYPES[value.dtype] for name, value in values.items() if torch.is_tensor(value)}
    types = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    binary = triton.compile(ASTSource(kernel, types, constants, aligned), target, options)
    print(kernel.__name__, len(binary.asm["cubin"]), binary.metadata.shared, "mma" in binary.asm["ptx"])


def main():
    triton.JITFunction.run = compile_instead
    for dtype, changes in MODELS:
        shape, device = shape_of(**changes), torch.device("cpu")
        kv_dtype = torch.float8_e4m3fn if dtype == torch.float16 and int(sys.argv[1]) >= 89 else dtype
        backend, cache = TritonBackend(shape, dtype, device, 16), KvCache(1, token_major(shape, 16), kv_dtype, device)
        cache.allocate(1)
        vector = torch.ones(4096, dtype=dtype)
        extras = ((vector, vector), vector) if shape.has_sinks else (None, None)
        for spans in ([(0, 5)], [(5, 6)]):
            host = describe(spans, [[0]], 16)
            step = unpack(torch.from_numpy(pack(host, 16)), host, graphed=False)
            backend.plan(host, step)
            layer = AttentionLayer(shape, cache, 0, shape.rotations(16), None, *extras)
            backend.attention(vector.expand(len(host.positions), -1), layer, step)
        backend.activate(backend.norm(vector[None], vector, 1e-5))
        for rows, group in ((1, 4096), (100, 128)):
            weight = Scaled(torch.empty(256, 4096, dtype=torch.float8_e4m3fn), torch.empty(256, 4096 // group), group)
            scaled_linear(vector.expand(rows, -1), weight)


if __name__ == "__main__":
    main()
