"""What `ab` does differently for set:plan= sides, each of which is all the ranks of a model."""

from collections.abc import Sequence
from dataclasses import replace

from embbench.analysis.compare.options import JudgeOptions
from embbench.analysis.compare.plans import SlowestRankRule, slowest_rank_name
from embbench.analysis.stats.sequential import PairDesign
from embbench.commands.sides import SideSpec
from embbench.notes.inputs import InputNote
from embbench.runner.results import Results
from embbench.sources.load import WorkloadOptions, load
from embbench.worker.messages import case_id
from embbench.workload.spec import Workload


def workloads_of_sides(sides: Sequence[SideSpec], options: WorkloadOptions) -> list[list[Workload]]:
    if not any(side.sets_plan for side in sides):
        return [load(side.workloads(options)) for side in sides]
    options = replace(options, plan=options.plan or "captured")
    base, head = ({part.name: part for part in load(side.workloads(options))} for side in sides)
    # The sides are measured rank by rank, so a side declines a rank that only the other uses.
    return [
        [own.get(name) or _idle(part, side) for name, part in (base | head).items()]
        for side, own in zip(sides, (base, head), strict=True)
    ]


def _idle(part: Workload, side: SideSpec) -> Workload:
    return replace(part, notes=(InputNote.IDLE_RANK.note(name=part.name, side=side.label),))


def slowest_rank_rule(
    base: Results, head: Results, design: PairDesign, judging: JudgeOptions
) -> SlowestRankRule:
    schedule = head.schedule
    names = {name: slowest_rank_name(record) for name, record in schedule.blank.workloads.items()}
    case_ids = {
        case_id(names[job.workload.name], job.backend, phase)
        for job in schedule.jobs
        for phase in job.phases
    }
    judging.tolerances.check_all_match(sorted(case_ids))
    is_on_gpu = schedule.device.gpu is not None
    return SlowestRankRule(
        sorted(case_ids), design, judging, is_on_gpu, lambda: (base.report(), head.report())
    )
