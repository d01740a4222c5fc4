"""The phases: how each is prepared and counted, in one process and on real ranks alike.

To add one, add it to PHASES. Nothing here imports torch, since the runner plans with these too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Literal, Protocol

from embbench.lists import grouped
from embbench.report.settings import Settings
from embbench.workload.summary import Traffic
from embbench.workload.values import choice

Pass = Literal["forward", "backward"]  # a method of the backend


class Iteration(Protocol):
    """One batch on its way through a kernel. On real ranks a pass includes its exchanges."""

    def forward(self) -> None: ...

    def backward(self) -> None: ...


@dataclass(frozen=True)
class Phase:
    name: str
    timed: tuple[Pass, ...]
    untimed: tuple[Pass, ...] = ()  # these come first, off the clock

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.untimed + self.timed

    @property
    def trains(self) -> bool:
        return "backward" in self.passes

    def prepare(self, iteration: Iteration) -> Callable[[], None]:
        """Do the untimed passes, and return the call to time."""
        for name in self.untimed:
            getattr(iteration, name)()
        calls: list[Callable[[], None]] = [getattr(iteration, name) for name in self.timed]
        if len(calls) == 1:
            return calls[0]

        def timed() -> None:
            for call in calls:
                call()

        return timed

    def count(self, traffic: Mapping[Pass, Traffic]) -> Traffic:
        """The bytes that the timed passes move together."""
        each_pass = [astuple(traffic[name]) for name in self.timed]
        return Traffic(*map(sum, zip(*each_pass, strict=True)))


PHASES = {
    phase.name: phase
    for phase in (
        Phase("forward", timed=("forward",)),
        Phase("backward", untimed=("forward",), timed=("backward",)),
        # Only this phase shows work that a kernel moves into its training forward pass, or defers.
        Phase("step", timed=("forward", "backward")),
    )
}

PhaseGroup = tuple[str, ...]  # phases that are sampled from the same iterations


def parse_phases(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(choice(*PHASES), names))


def trains(phases: Iterable[str]) -> bool:
    return any(PHASES[name].trains for name in phases)


def phase_groups(phases: Iterable[str], settings: Settings) -> list[PhaseGroup]:
    """Phases that make the same passes share iterations, where timing pass by pass reads the same.

    It does not on a GPU, which would go idle between the passes, nor with a flush before each.
    """
    if settings.device != "cpu" or settings.cache != "warm":
        return [(name,) for name in phases]
    return list(map(tuple, grouped(phases, lambda name: PHASES[name].passes).values()))
