"""Builds a workload whose batches are the chosen steps of a job."""

from dataclasses import replace

import numpy as np

from embbench.errors import UserError
from embbench.workload.batches import draw_matrices
from embbench.workload.build import Fields, build
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes, StepWork
from embbench.workload.values import check_cells


def build_with_steps(given: Fields) -> Workload:
    """For any workload whose ids are drawn. As in a trace, --batches keeps the first steps."""
    fields = dict(given)
    step, job = fields.pop("step", None), fields.pop("step_sizes", None)
    workload = build(fields)
    if job is None and workload.redraw:
        job = StepSizes.checked(np.stack(draw_matrices(workload)))
        if step is None:
            return replace(
                workload, job=job, typical_step=StepWork(job, workload.bag_size).typical()
            )
    elif job is None:
        return _with_one_matrix(workload, step)
    elif workload.steps:
        job = StepSizes.checked(job.sizes, workload.steps)
    if step is None and "batches" in given:
        job = job.at(slice(workload.batches))
        job = StepSizes.checked(job.sizes, job.numbers, job.lookups)
    work = StepWork(job, workload.bag_size)
    timed = work.to_time(step, takes_all="batches" in given)
    check_cells(workload.features, workload.ranks, len(timed))
    numbers = tuple(job.numbers[timed].tolist())
    workload = replace(workload, batch_sizes=job.matrix(timed[0]), steps=numbers, redraw=False)
    if job.lookups is not None and "bag_size" not in given:
        of_steps = job if step is None else job.at(np.array(timed))
        workload = replace(workload, bag_size=of_steps.bag_sizes())
    if step is not None:  # its batches have that step's sizes, and each has its own ids
        return replace(workload, typical_step=numbers[0])
    return replace(
        workload,
        step_sizes=tuple(map(job.matrix, timed)),
        batches=len(timed),
        job=job,
        typical_step=int(job.numbers[work.typical()]),
    )


def _with_one_matrix(workload: Workload, step: int | str | None) -> Workload:
    number = workload.steps[0] if workload.steps else 0
    if isinstance(step, int) and step != number:
        raise UserError(
            f"--step: there is no step {step}, since this workload has only one matrix of batch "
            "sizes"
        )
    return replace(workload, typical_step=number)
