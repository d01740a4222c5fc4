"""Time on the GPU alone, without the delay of launching the work."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from embbench.worker.clocks.clock import Call, Clock

# How long the stream is held, as multiples of the host's time. Each is tried if the last ran out.
_HOLDS = (1.5, 4, 12)
_MARGIN_US = 50.0  # for recording the events


class DeviceTimer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.backend_waits = False

    def time(
        self, prepared: Callable[[], AbstractContextManager[Call]], host_us: float
    ) -> float | None:
        """`prepared()` gives a new call for each try, since a training step cannot be repeated.

        A backend that waits for the device outlasts every hold, and is not tried again.
        """
        for hold in () if self.backend_waits else _HOLDS:
            with prepared() as call:
                device_us = self._clock.time_device(call, hold * (host_us + _MARGIN_US))
            if device_us is not None:
                return device_us
        self.backend_waits = True
        return None
