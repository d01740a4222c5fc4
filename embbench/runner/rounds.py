"""Measures in rounds of one fresh process a task, which spreads a slow minute over all cases."""

from collections.abc import Callable

from embbench.analysis.times import steady_error
from embbench.backends.registry import BUILT_IN
from embbench.launch.workers import remote
from embbench.runner.engine import Group, Member, measure
from embbench.runner.memory import copies_that_fit
from embbench.runner.results import PlannedTask, Results
from embbench.system import host

_MOST_AT_ONCE = 5


def run_rounds(results: Results, announce: Callable[[str], None]) -> None:
    at_once = {planned: _fitting_at_once(planned) for planned in results.tasks if planned.needs}
    rounds = results.blank.settings.processes
    measure(
        Group(
            [planned],
            planned.task.phases,
            number,
            _sample,
            announce,
            f"round {number + 1} of {rounds}",
            most,
        )
        for number in range(rounds)
        for planned, most in at_once.items()
    )


def _fitting_at_once(planned: PlannedTask) -> int:
    """A plug-in's processes run alone: two might race to build one file, and one could not be
    paused with all its child processes while the other samples. So do those of `dist`, which keep
    in step with the other ranks.
    """
    task = planned.task
    is_one_core = task.settings.device == "cpu" and task.settings.threads == 1
    if task.calls or task.backend not in BUILT_IN or not is_one_core:
        return 1
    # With one more than there are cores, none is idle while a worker waits for its turn.
    return max(1, min(_MOST_AT_ONCE, int(host.cores()) + 1, copies_that_fit(planned.needs)))


def _sample(members: list[Member]) -> None:
    """A worker that is alone in its group takes all its samples in one turn."""
    (member,) = members
    steady_errors = {}  # by phase: the error of a median at which more samples would add little
    if member.planned.task.settings.stops_when_steady:
        for phase in member.phases:
            earlier = member.planned.cases[phase].measurements
            steady_errors[phase] = steady_error([process.samples_us for process in earlier])
    member.worker.restart_timeout()
    member.worker.send(remote.bench.sample, steady_errors)
    member.answer()
