"""Which cases run: by the flags, or else by a suite's keys; and then by --case."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product

from embbench.analysis.compare.totals import total_name
from embbench.backends.registry import DEFAULT_BACKENDS, shown_name, targets_by_name
from embbench.commands.options import MeasureOptions
from embbench.errors import blaming
from embbench.lists import distinct
from embbench.patterns import chosen_ids
from embbench.worker.messages import Task, case_id
from embbench.worker.phases import PHASES, parse_phases
from embbench.workload.spec import Workload
from embbench.workload.sweeps import swept_model


def select(
    workloads: Sequence[Workload], options: MeasureOptions, other_backend: str | None = None
) -> list[Task]:
    """A case is also kept if --case names its model's slowest rank, or names it under
    `other_backend`, the other side's in an `ab`.
    """
    asked = [options.backends or workload.backends or DEFAULT_BACKENDS for workload in workloads]
    names = {backend: shown_name(backend) for backend in distinct(chain(*asked))}
    offered = []  # each workload and backend, with the ids that choose each of its phases
    for workload, backends in zip(workloads, asked, strict=True):
        with blaming(f"workload {workload.name}: phase"):
            wanted = options.phases or parse_phases(workload.phases) or PHASES
        titles = [workload.name]
        if workload.part.owner is not None:
            titles.append(total_name(swept_model(workload.part, dict(workload.swept))))
        # Workers need no sizes of the whole job, and the report says which of its steps are timed.
        notes = distinct(filter(None, [*workload.notes, workload.note_on_steps]))
        workload = replace(workload, job=None, notes=tuple(notes))
        for backend in filter(backends.__contains__, names):
            sides = [names[backend], other_backend or names[backend]]
            # In the order of PHASES, so that inference is measured before the tables are trained.
            ids = {
                case_id(title, side, phase): phase
                for phase, side, title in product(PHASES, sides, titles)
                if phase in wanted
            }
            offered.append((workload, backend, ids))
    kept = chosen_ids(options.cases, [name for *_, ids in offered for name in ids])
    targets = targets_by_name(distinct(backend for _, backend, ids in offered if kept & ids.keys()))
    is_default = not (options.backends or any(workload.backends for workload in workloads))
    tasks = {}
    for workload, backend, ids in offered:
        name = names[backend]  # which two spellings of a file's path share
        if phases := tuple(distinct(phase for one, phase in ids.items() if one in kept)):
            task = Task(workload, name, targets[name], phases, options.settings, is_default)
            tasks[workload.name, name] = task
    return list(tasks.values())
