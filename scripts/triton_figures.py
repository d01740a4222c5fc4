"""What the compiler makes of the Triton backend's launches, for a GPU that need not be there.

It cannot be used under TRITON_INTERPRET=1.
"""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.backends.triton.vbe import Tiling, TritonVbe, warps_for
from embbench.workload.inputs import timed_batches
from embbench.workload.spec import Workload

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@dataclass(frozen=True)
class Figures:
    """Barriers, shuffles and loads are counts of PTX instructions, not of their executions."""

    kernel: str
    warps: int
    registers: int
    spilled_bytes: int
    barriers: int
    shuffles: int
    loads_by_bits: dict[int, int]

    def __str__(self) -> str:
        loads = ", ".join(f"{count} x {bits}" for bits, count in self.loads_by_bits.items())
        return (
            f"{self.kernel:<13} warps {self.warps}  registers {self.registers:>3}  "
            f"spilled bytes {self.spilled_bytes}  barriers {self.barriers:>2}  "
            f"shuffles {self.shuffles:>3}  loads by bits: {loads}"
        )


def compiled_figures(workload: Workload, capability: int, tiling: Tiling) -> list[Figures]:
    """One for each launch of a training step, none of which is run."""
    figures = []

    class Compiling(TritonVbe):
        def launch(
            self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any
        ) -> None:
            figures.append(_figures(_compile(kernel, capability, arguments, constants)))

    Compiling.tiling = tiling
    cpu = torch.device("cpu")
    backend = Compiling(workload, Tables(workload, cpu), cpu)
    batch = to_device(workload, timed_batches(workload)[0], cpu)
    output = backend.forward(batch)
    backend.start_training()
    backend.backward(batch, output, output)
    return figures


def _compile(
    kernel: Any, capability: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> Any:
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    aligned = {}
    for position, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name] = _POINTERS[value.dtype]
            aligned[position,] = [["tt.divisibility", 16]]
        elif value is None:
            constants[name] = None
        else:
            signature[name] = "i32" if isinstance(value, int) else "fp32"
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": warps_for(constants.get("COLUMNS", 1))}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def _figures(built: Any) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(cubin)]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", usage)}
    ptx = built.asm["ptx"]
    loads = Counter(
        int(lanes or 1) * int(bits)
        for lanes, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    )
    return Figures(
        built.name,
        built.metadata.num_warps,
        used["REG"],
        used["STACK"] + used["LOCAL"],
        len(re.findall(r"\bbar(?:rier)?\.(?:warp\.)?sync", ptx)),
        ptx.count("shfl.sync"),
        dict(sorted(loads.items(), reverse=True)),
    )
