"""A GPU's clock and throttle reasons, read only.

Without NVML every reading is absent, and the run goes on.
"""

from typing import Any

# NVML's clock event bits that mean the card is held back. Idling and clocks set by the user are not
# among them.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def _card_of(nvml: Any, uuid: str) -> Any:
    """By UUID, since CUDA_VISIBLE_DEVICES renumbers torch's devices but not NVML's."""
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare}")
    except nvml.NVMLError:
        instance = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare}")
        # Clocks and power belong to the whole card.
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)


class Monitor:
    def __init__(self, uuid: str) -> None:
        self._nvml: Any = None
        try:
            import pynvml
        except ImportError:
            return
        try:
            pynvml.nvmlInit()
            self._card = _card_of(pynvml, uuid)
        except pynvml.NVMLError:
            return
        self._nvml = pynvml

    def limits(self) -> tuple[str | None, int | None, float | None]:
        """The driver's version, the highest clock in MHz and the power limit in watts."""
        if self._nvml is None:
            return None, None, None
        milliwatts = self._ask("nvmlDeviceGetEnforcedPowerLimit", self._card)
        return (
            self._ask("nvmlSystemGetDriverVersion"),
            self._ask("nvmlDeviceGetMaxClockInfo", self._card, self._nvml.NVML_CLOCK_SM),
            milliwatts / 1000 if milliwatts else None,
        )

    def read(self) -> tuple[int | None, tuple[str, ...]]:
        if self._nvml is None:
            return None, ()
        bits = self._ask("nvmlDeviceGetCurrentClocksEventReasons", self._card)
        if bits is None:  # its name in older drivers
            bits = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", self._card) or 0
        clock_mhz = self._ask("nvmlDeviceGetClockInfo", self._card, self._nvml.NVML_CLOCK_SM)
        return clock_mhz, tuple(name for bit, name in _THROTTLES.items() if bits & bit)

    def _ask(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, function)(*arguments)
        except (self._nvml.NVMLError, AttributeError):
            return None
