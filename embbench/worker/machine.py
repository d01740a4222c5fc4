"""Measures the machine itself: its memory bandwidth, and its timers on work of known duration."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median
from time import perf_counter_ns, thread_time_ns

import torch
from torch.nn.functional import embedding_bag

from embbench.backends.tables import gather_rows
from embbench.report.records import Limits, TimerReading
from embbench.report.settings import Settings
from embbench.worker.clocks import cuda, devices
from embbench.worker.clocks.clock import Call, Clock, DeviceTimer
from embbench.worker.clocks.cpu import last_level_cache_bytes

_REPEATS = 7
_BAG = 32
_LEAST_COPY_BYTES, _MOST_COPY_BYTES = 2**28, 2**30
_MOST_LOOKUPS = 2**22

_READINGS = 21
_DELAY_US = 2000.0
# Milliseconds, so that a launch's own microseconds stay far inside the tolerance.
_SPIN_CYCLES = 5_000_000
_LONG_SPIN_CYCLES = 100 * _SPIN_CYCLES


def measure_limits(settings: Settings, row_bytes: int) -> Limits:
    """Streaming, and by random rows. Both count reads and writes."""
    device = devices.enter(settings)
    clock = devices.clock_for(device, "warm")
    is_gpu = device.type == "cuda"
    cache_bytes = cuda.describe(device).l2_bytes if is_gpu else last_level_cache_bytes()
    columns = max(1, round(row_bytes / 4))
    row_bytes = 4 * columns
    half = min(max(8 * cache_bytes, _LEAST_COPY_BYTES), _MOST_COPY_BYTES) // row_bytes
    table = torch.ones(2 * half, columns, device=device)
    copy = partial(table[half:].copy_, table[:half])
    streaming = table.nbytes / _best_us(clock, [copy] * _REPEATS)

    # Which of pooling and gathering is nearer the limit depends on the device and the row's width.
    bags = max(1, min(half // 2, _MOST_LOOKUPS) // _BAG)
    draws = torch.randint(2 * half, (_REPEATS, bags, _BAG), device=device)
    read_bytes = bags * _BAG * (row_bytes + draws.element_size())
    pooling = [partial(embedding_bag, rows, table, mode="sum") for rows in draws]
    gathering = [partial(gather_rows, table, rows.view(-1)) for rows in draws[:3]]
    random_rows = max(
        (read_bytes + bags * row_bytes) / _best_us(clock, pooling),
        (read_bytes + bags * _BAG * row_bytes) / _best_us(clock, gathering),
    )
    return Limits(table.nbytes, streaming / 1000, random_rows / 1000, row_bytes)


def _best_us(clock: Clock, calls: Sequence[Call]) -> float:
    """A limit is the best that the machine did, by the clock that a case's GB/s comes from."""
    first = clock.time(calls[0])
    timer = DeviceTimer(clock)

    def time_us(call: Call) -> float:
        device_us = timer.time(lambda: nullcontext(call), first.host_us or 0)
        return device_us or clock.time(call).elapsed_us

    return min(first.elapsed_us, *map(time_us, calls[1:]))


def read_timers(settings: Settings) -> list[TimerReading]:
    device = devices.enter(settings)
    clock = devices.clock_for(device, "warm")
    if device.type == "cuda":
        return _read_on_gpu(clock)
    # The CPU's clock leaves out waits for a core, as the thread's own time does.
    read_us = median(
        clock.time(partial(_delay, thread_time_ns)).elapsed_us for _ in range(_READINGS)
    )
    return [TimerReading("call", "a host delay", _DELAY_US, read_us)]


def _read_on_gpu(clock: Clock) -> list[TimerReading]:
    spin_us = _spin_us(clock)
    readings = []
    for work, call, delay_us in (
        ("a spin", partial(cuda.spin, _SPIN_CYCLES), 0.0),
        ("a spin after a host delay", _delayed_spin, _DELAY_US),
    ):
        call_us, device_us = _read_both(clock, call)
        readings.append(TimerReading("call", work, delay_us + spin_us, call_us))
        readings.append(TimerReading("device", work, spin_us, device_us))
    return readings


def _spin_us(clock: Clock) -> float:
    """How long a short spin takes, worked out from a long spin that the host's clock times. The
    answer then does not depend on the events that it is to check.
    """
    long_spin = partial(cuda.spin, _LONG_SPIN_CYCLES)
    clock.time(long_spin)  # brings the card up to its clock
    start = perf_counter_ns()
    clock.time(long_spin)
    return (perf_counter_ns() - start) / 1000 * _SPIN_CYCLES / _LONG_SPIN_CYCLES


def _read_both(clock: Clock, call: Call) -> tuple[float, float | None]:
    """Call time and device time, taken in turn as a benchmark takes them."""
    calls_us, devices_us = [], []
    for _ in range(_READINGS):
        sample = clock.time(call)
        calls_us.append(sample.elapsed_us)
        device_us = DeviceTimer(clock).time(lambda: nullcontext(call), sample.host_us or 0)
        if device_us:
            devices_us.append(device_us)
    return median(calls_us), median(devices_us) if devices_us else None


def _delay(now_ns: Callable[[], int]) -> None:
    end = now_ns() + _DELAY_US * 1000
    while now_ns() < end:  # a sleep would overshoot
        pass


def _delayed_spin() -> None:
    _delay(perf_counter_ns)
    cuda.spin(_SPIN_CYCLES)
