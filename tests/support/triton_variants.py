"""The Triton backend with a GPU's tile size, and a program that compiles its launches for GPUs that
are not there.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from embbench.backends import triton_kernels
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.triton_vbe import GPU_TILE, TritonVbe
from embbench.workload.batches import draw_batches
from tests.support.helpers import tiny

POINTERS = {
    "float32": "*fp32",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "int32": "*i32",
    "int64": "*i64",
}


class GpuTiles(TritonVbe):
    tile = GPU_TILE


class CompilesInstead:
    def __init__(self, kernel, capability, results):
        self.kernel, self.target, self.results = kernel, GPUTarget("cuda", capability, 32), results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **constants):
        signature, aligned = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}
        for position, (name, value) in enumerate(
            zip(self.kernel.arg_names, arguments, strict=False)
        ):
            if isinstance(value, torch.Tensor):
                signature[name] = POINTERS[str(value.dtype).removeprefix("torch.")]
                aligned[position,] = [["tt.divisibility", 16]]
            elif value is None:
                constants[name] = None
            else:
                signature[name] = "i32" if isinstance(value, int) else "fp32"
        built = triton.compile(
            triton.compiler.ASTSource(self.kernel, signature, constants, aligned), self.target
        )
        vector_loads = sum(
            "ld.global" in line and ".v4" in line for line in built.asm["ptx"].splitlines()
        )
        self.results[self.kernel.__name__] = {
            "cubin_bytes": len(built.asm["cubin"]),
            "vector_loads": vector_loads,
        }


if __name__ == "__main__":
    results, cpu, workload = (
        {},
        torch.device("cpu"),
        tiny(batch_sizes=[[80], [9]], **json.loads(sys.argv[2])),
    )
    for name in ("pool", "transpose", "sum_chunks", "update"):
        setattr(
            triton_kernels,
            name,
            CompilesInstead(getattr(triton_kernels, name), int(sys.argv[1]), results),
        )
    backend, batch = (
        TritonVbe(workload, Tables(workload, cpu), cpu),
        to_device(workload, draw_batches(workload)[0], cpu),
    )
    output = backend.forward(batch)
    backend.start_training()
    backend.backward(batch, output, output)
    print(json.dumps(results))
