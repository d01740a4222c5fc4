"""Reads the timers on work whose duration is known."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from time import perf_counter_ns, thread_time_ns

from embbench.report.records import TimerReading
from embbench.report.settings import Settings
from embbench.worker.clocks import cuda, devices
from embbench.worker.clocks.clock import Call, Clock
from embbench.worker.clocks.device_time import DeviceTimer

_REPEATS = 21
_DELAY_US = 2000.0
# Milliseconds, so that a launch's own microseconds stay far inside the tolerance.
_SPIN_CYCLES = 5_000_000
_LONG_SPIN_CYCLES = 100 * _SPIN_CYCLES


def read_timers(settings: Settings) -> list[TimerReading]:
    device = devices.enter(settings)
    clock = devices.clock_for(device, "warm")
    if device.type == "cuda":
        return _read_on_gpu(clock)
    # The CPU's clock leaves out waits for a core, as the thread's own time does.
    read_us = median(
        clock.time(partial(_delay, thread_time_ns)).elapsed_us for _ in range(_REPEATS)
    )
    return [TimerReading("call", "a host delay", _DELAY_US, read_us)]


def _read_on_gpu(clock: Clock) -> list[TimerReading]:
    spin_us = _spin_us(clock)
    readings = []
    for work, call, delay_us in (
        ("a spin", _spin, 0.0),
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
    for _ in range(_REPEATS):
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


def _spin() -> None:
    cuda.spin(_SPIN_CYCLES)


def _delayed_spin() -> None:
    _delay(perf_counter_ns)
    _spin()
