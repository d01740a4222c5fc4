"""Typed options, parsed once from the CLI's flags or the Python API's keywords."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from embbench.errors import UserError, blaming
from embbench.patterns import CaseFilter
from embbench.report.records import Settings
from embbench.worker.phases import parse_phases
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
    cases: CaseFilter = field(default_factory=CaseFilter)

    @classmethod
    def parse(
        cls,
        defaults: Settings,
        *,
        backend: object = (),
        phase: object = (),
        case: object = (),
        verbose: bool = False,
        **settings: object,
    ) -> Self:
        """`settings` are any of SETTING_FLAGS."""
        phases = parse_phases(repeated(phase))
        cases = CaseFilter(tuple(map(str, repeated(case))))
        backends = tuple(map(_backend_name, repeated(backend)))
        return cls(_parse_settings(defaults, settings), backends, phases, bool(verbose), cases)


CONFIRM_FLAGS = ("processes", "time", "timeout")


@dataclass(frozen=True)
class ConfirmOptions:
    measuring: MeasureOptions  # of which the device, the threads and the cache are the reports'
    build: str | None = None

    @classmethod
    def parse(cls, *, confirm: bool, build: str | None, **settings: Any) -> Self | None:
        """None without --confirm. `settings` are any of CONFIRM_FLAGS."""
        if confirm:
            return cls(MeasureOptions.parse(AB_DEFAULTS, **settings), build)
        for name, value in {"build": build, **settings}.items():
            if value is not None:
                raise UserError(f"--{name} is for the pairs of --confirm, which was not given")
        return None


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
