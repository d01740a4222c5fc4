"""Which steps of a trace are timed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embbench.errors import UserError
from embbench.notes.inputs import InputNote
from embbench.notes.note import Note
from embbench.sources.traces.captured_steps import stand_ins
from embbench.sources.traces.joined_trace import AnyTrace, JoinedTrace
from embbench.sources.traces.replay import shaped_batches, wanted_ranks
from embbench.units import listed, listed_up_to
from embbench.workload.batches import HostBatch, sizes_of, split_evenly
from embbench.workload.build import Fields
from embbench.workload.steps import StepSizes, StepWork, check_steps


def chosen_steps(
    trace: AnyTrace, given: Fields, step: int | str | None
) -> tuple[StepSizes, list[int], dict[int, HostBatch]]:
    """The job, the positions of its timed steps, and by their numbers at least those batches."""
    takes_all = "batches" in given or "steps" in given
    if trace.job is None or (takes_all and step is None):
        numbered = shaped_batches(trace, given)
        job = sizes_of(numbered)
        if trace.job and trace.job.by_owner is not None:
            positions = np.searchsorted(trace.job.numbers, job.numbers)
            job = replace(job, by_owner=trace.job.by_owner[positions])
        return job, StepWork(job).to_time(step, takes_all=takes_all), numbered
    job = _shaped_job(trace, trace.job, given)
    work = StepWork(job)
    timed = work.to_time(step, takes_all=False)
    kept = np.flatnonzero(np.isin(job.numbers, trace.kept) & job.sizes.any(axis=(1, 2))).tolist()
    if step is None:
        timed = stand_ins(work, timed, kept)
    if isinstance(trace, JoinedTrace):
        (needed,) = stand_ins(work, [work.typical()], kept) if step is None else timed
        _check_kept(trace, work, needed, kept)
        timed = [position for position in timed if position in kept]
    return job, timed, shaped_batches(trace, given | {"steps": job.numbers[timed].tolist()})


def _check_kept(trace: JoinedTrace, work: StepWork, position: int, kept: list[int]) -> None:
    """Plans are judged on real ids alone, so no rank's are filled in from another step."""
    if position in kept:
        return
    numbers = work.steps.numbers
    lacking = listed_up_to(trace.files_without_ids(int(numbers[position])))
    problem = f"the ids of step {numbers[position]} were not kept in {lacking}"
    if not kept:
        raise UserError(f"{problem}; capture the job again with a larger max_bytes")
    nearest = min(kept, key=lambda other: abs(work.totals[other] - work.totals[position]))
    raise UserError(
        f"{problem}. Of the steps that every rank kept, --step {numbers[nearest]} is nearest to it "
        "in lookups"
    )


def _shaped_job(trace: AnyTrace, job: StepSizes, given: Fields) -> StepSizes:
    """With the chosen features and the wanted ranks, like its batches."""
    if features := given.get("select_features"):
        if max(features) >= job.sizes.shape[1] or not job.sizes[:, list(features)].any():
            shaped_batches(trace, given)  # which says what is wrong
        job = job.of_features(list(features))
    ranks = wanted_ranks(given)
    if ranks and ranks != job.sizes.shape[2] and job.lookups is not None:
        check_steps(len(job), job.sizes.shape[1], ranks)
        sizes = split_evenly(job.sizes.sum(axis=2), ranks)
        job = replace(job, sizes=sizes, lookups=split_evenly(job.lookups.sum(axis=2), ranks))
    return job


def step_notes(trace: AnyTrace, timed: list[int]) -> Iterator[Note]:
    capture = trace.capture
    if capture and capture.job and not capture.job.trains and not capture.is_inference:
        yield InputNote.NOT_TRAINED.note()
    if isinstance(trace, JoinedTrace):
        yield from trace.notes()
    if not trace.kept:
        yield InputNote.NO_ROOM_FOR_IDS.note()
    elif not trace.has_indices:
        yield InputNote.NO_IDS.note()
    elif borrowed := [str(number) for number in timed if number not in trace.kept]:
        nearest = sorted(trace.kept, key=lambda number: abs(number - int(borrowed[0])))[:3]
        kept = listed(list(map(str, sorted(nearest))))
        yield InputNote.IDS_BORROWED.note(steps=listed(borrowed), kept=kept)
