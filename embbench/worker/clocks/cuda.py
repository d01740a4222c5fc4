"""Every call to torch.cuda."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns

import torch

from embbench.errors import UserError
from embbench.report.records import Gpu
from embbench.units import counted
from embbench.worker.clocks.clock import Call, Sample
from embbench.worker.clocks.cpu import elapsed_us, python_loop
from embbench.worker.clocks.nvml import Monitor

_MIN_FLUSH_BYTES = 64 * 2**20
_PROBE_BYTES = 64 * 2**20


def why_no_gpu() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    return None if torch.cuda.is_available() else "torch finds no CUDA device or driver"


def select(index: int) -> torch.device:
    if index >= torch.cuda.device_count():
        raise UserError(
            f"--device cuda:{index}: torch sees {counted(torch.cuda.device_count(), 'GPU')}"
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)  # kernels and NCCL launch on the current device
    return device


def describe(device: torch.device) -> Gpu:
    card = torch.cuda.get_device_properties(device)
    return Gpu(
        card.name,
        card.total_memory,
        card.L2_cache_size,
        card.multi_processor_count,
        f"{card.major}.{card.minor}",
        *Monitor(str(card.uuid)).limits(),
    )


def free_bytes(device: torch.device) -> int:
    """What is left for a workload, once the clock has its buffers."""
    free: int = torch.cuda.mem_get_info(device)[0]
    return free - _flush_bytes(device) - 2 * _PROBE_BYTES


def spin(cycles: int) -> None:
    """Enqueue a kernel that does nothing for a known number of clock cycles."""
    torch.cuda._sleep(cycles)


def _flush_bytes(device: torch.device) -> int:
    return max(4 * int(torch.cuda.get_device_properties(device).L2_cache_size), _MIN_FLUSH_BYTES)


class CudaClock:
    def __init__(self, device: torch.device, cold: bool, *, watched: bool = True) -> None:
        self._device = device
        self._flush = (
            torch.empty(_flush_bytes(device), dtype=torch.uint8, device=device) if cold else None
        )
        self._probe = torch.empty(2, _PROBE_BYTES, dtype=torch.uint8, device=device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._monitor = (
            Monitor(str(torch.cuda.get_device_properties(device).uuid)) if watched else None
        )

    def time(self, call: Call) -> Sample:
        if self._flush is not None:
            self._flush.zero_()
        # Starting from an idle GPU keeps earlier work from hiding the time that the host takes to
        # launch.
        torch.cuda.synchronize(self._device)
        stream = torch.cuda.current_stream(self._device)
        self._start.record(stream)
        began = perf_counter_ns()
        result = call()
        host_us = (perf_counter_ns() - began) / 1000
        self._end.record(stream)
        clock_mhz, reasons = (
            self._monitor.read() if self._monitor else (None, ())
        )  # while the GPU is still at work
        self._end.synchronize()
        del result
        return Sample(
            max(self._start.elapsed_time(self._end) * 1000, 0.001), host_us, clock_mhz, reasons
        )

    def probes(self) -> dict[str, float]:
        target, source = self._probe
        return {
            "copy": self.time(lambda: target.copy_(source)).elapsed_us,
            "python": elapsed_us(python_loop),
        }

    @contextmanager
    def labelled(self, name: str) -> Iterator[None]:
        torch.cuda.nvtx.range_push(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_pop()

    def memory_in_use(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device)
