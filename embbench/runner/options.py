"""Typed options, parsed once from the CLI's flags or the Python API's keywords."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from embbench.backends.registry import DEFAULT_BACKENDS, target_of
from embbench.errors import UserError, blaming
from embbench.report.records import Settings
from embbench.worker.phases import PHASES
from embbench.workload import values

AB_DEFAULTS = Settings(processes=40, time_s=0.15)


def parse_device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value)):
        raise UserError(f"{str(value)!r} is none of auto, cpu, cuda and cuda:N")
    return str(value)


# For each flag, its field in Settings and its parser.
SETTING_FLAGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "device": ("device", parse_device),
    "threads": ("threads", values.whole(1, 4096)),
    "processes": ("processes", values.whole(1, 10_000)),
    "time": ("time_s", values.number(0, 86_400)),
    "cache": ("cache", values.choice("auto", "cold", "warm")),
    "timeout": ("timeout_s", values.number(0.001, 10**6)),
}


@dataclass(frozen=True)
class MeasureOptions:
    settings: Settings = field(default_factory=Settings)
    backends: tuple[str, ...] = ()  # none means the default ones
    phases: tuple[str, ...] = ()  # none means all
    verbose: bool = False

    @classmethod
    def parse(
        cls,
        defaults: Settings,
        *,
        backend: object = (),
        phase: object = (),
        verbose: bool = False,
        **settings: object,
    ) -> Self:
        """`settings` are any of SETTING_FLAGS."""
        with blaming("--phase"):
            phases = tuple(map(values.choice(*PHASES), repeated(phase)))
        backends = tuple(map(_backend_name, repeated(backend)))
        return cls(_parse_settings(defaults, settings), backends, phases, bool(verbose))

    def targets(self) -> dict[str, str]:
        """Each backend's module:Class, by its name."""
        return {name: target_of(name) for name in self.backends or DEFAULT_BACKENDS}

    def chosen_phases(self) -> tuple[str, ...]:
        """In the order of PHASES, so that inference is measured before the tables are trained."""
        return tuple(name for name in PHASES if name in (self.phases or PHASES))


def repeated(value: object) -> list[Any]:
    """The values of a repeatable flag. One value needs no list around it."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | os.PathLike):
        return list(value)
    return [value]


def _backend_name(backend: object) -> str:
    if not isinstance(backend, type):
        return str(backend)
    if backend.__module__ == "__main__" or "." in backend.__qualname__:
        raise UserError(
            f"workers import their backend, so {backend.__name__} must stand at the top level of "
            "a module of its own, not in a script or a notebook"
        )
    return f"{backend.__module__}:{backend.__name__}"


def _parse_settings(defaults: Settings, given: dict[str, object]) -> Settings:
    changes = {}
    for name, value in given.items():
        if value is not None:
            field_name, parse = SETTING_FLAGS[name]
            with blaming(f"--{name}"):
                changes[field_name] = parse(value)
    settings = replace(defaults, **changes)
    if settings.time_s >= settings.timeout_s:
        raise UserError(
            f"--time {settings.time_s:g} does not fit within --timeout {settings.timeout_s:g}"
        )
    return settings
