"""`params`: what is counted of a workload without allocating its tables."""

from dataclasses import dataclass
from pathlib import Path

from embbench.commands.saving import report_path
from embbench.errors import blaming
from embbench.formats import PARAMS_FORMAT
from embbench.notes.inputs import InputNote
from embbench.report.stored_params import StoredParams
from embbench.report.writing import check_not_an_input, check_writable, save_json
from embbench.runner.memory import check_params_fit
from embbench.runner.progress import Progress
from embbench.sources.load import WorkloadOptions, load, load_for_ranks
from embbench.sources.plans import plan_sharding
from embbench.sources.traces.replay import typical_inputs
from embbench.system.privacy import with_texts_scrubbed
from embbench.textfile import listing_reads
from embbench.workload.spec import Workload
from embbench.workload.steps import StepSizes
from embbench.workload.summary import Params, Sharding


@dataclass(frozen=True)
class Described:
    workloads: list[Workload]
    stored: StoredParams

    def jobs(self) -> dict[str, StepSizes]:
        return {workload.name: workload.job for workload in self.workloads if workload.job}


def asks_for_sharding(options: WorkloadOptions) -> bool:
    """With an owner, a plan asks for the params of that rank's part."""
    sweeps_owner = any(text.partition("=")[0].strip() == "owner" for text in options.sweeps)
    return bool(options.plan) and "owner" not in options.overrides and not sweeps_owner


def describe(options: WorkloadOptions, output: str | None, progress: Progress) -> Described:
    progress.begin("Counting the batches")
    with listing_reads() as inputs:
        workloads = load(options)
    paths = _checked_paths(output, workloads[0].name, inputs)
    notes = [note for workload in workloads for note in workload.notes]
    if any(workload.is_whole_model for workload in workloads):
        notes.append(InputNote.NOT_DRAWN.note())
    params = {workload.name: _params_of(workload) for workload in workloads}
    stored = with_texts_scrubbed(StoredParams(params, list(dict.fromkeys(notes))))
    progress.end_stage()
    for path in paths:
        save_json(path, stored.json_keys())
        progress.say(f"Saved {path}")
    return Described(workloads, stored)


def describe_plan(options: WorkloadOptions, output: str | None, progress: Progress) -> Sharding:
    with listing_reads() as inputs:
        workload = load_for_ranks(options)
        if not workload.is_whole_model:
            check_params_fit(workload)
        sharding = with_texts_scrubbed(plan_sharding(workload, options.plan))
    for note in workload.notes:
        progress.say(note.text, "warning")
    for path in _checked_paths(output, workload.name, inputs):
        save_json(path, {"format": PARAMS_FORMAT} | vars(sharding))
        progress.say(f"Saved {path}")
    return sharding


def _checked_paths(output: str | None, name: str, inputs: list[Path]) -> list[Path]:
    paths = report_path(output, f"{name}-params")
    with blaming("-o"):
        for path in paths:
            check_not_an_input(path, inputs)
            check_writable(path, PARAMS_FORMAT)
    return paths


def _params_of(workload: Workload) -> Params:
    if not workload.is_whole_model:
        check_params_fit(workload)
    from embbench.params import reporter  # imports torch; bad input is refused first

    if workload.is_whole_model:
        return reporter.expected_params(workload)
    return reporter.report_params(workload, *typical_inputs(workload))
