"""A rough time for a run, so that a long one, or one that will time out, says so at the start."""

from collections.abc import Iterator
from dataclasses import dataclass

from embbench.runner.progress import Progress
from embbench.runner.results import Results
from embbench.units import waiting_time
from embbench.worker.messages import Job
from embbench.worker.phases import PhaseGroup, trains

# Of one thread on the reference machine. Others differ by a small factor, which a warning can bear.
_START_S = 0.15
_FILLED_BYTES_PER_S = 2e9
_MOVED_BYTES_PER_S = 8e9
_BACKWARD_S_PER_LOOKUP = 1e-7
_FBGEMM_VBE_S_PER_BAG = 7.5e-6
_CALLS_BESIDE_SAMPLES = 5  # to verify, to warm up and to try an unseen batch
_WORTH_SAYING_S = 120.0
_SUREST_TIMEOUT_S = 5.0  # a forecast below this is mostly its own error


@dataclass(frozen=True)
class _Forecast:
    case_id: str
    seconds: float  # in one process
    is_fbgemm_vbe: bool


def forecast(results: Results, rounds: int, progress: Progress, *, is_least: bool = False) -> None:
    """`rounds` is the number of processes for each job, or with `is_least` the fewest."""
    jobs = results.schedule.jobs
    found = [one for job in jobs for one in _forecasts(results, job)]
    total_s = rounds * sum(one.seconds for one in found)
    progress.expect(total_s)
    longest = max(found, key=lambda one: one.seconds)
    advice = ""
    if longest.is_fbgemm_vbe:
        advice = " FBGEMM's VBE is slow on a CPU; --layout padded is not."
    timeout_s = jobs[0].settings.timeout_s
    if longest.seconds > max(timeout_s, _SUREST_TIMEOUT_S):
        progress.say(
            f"{longest.case_id} will probably pass --timeout {timeout_s:g} s: each process needs "
            f"about {waiting_time(longest.seconds)}. Raise --timeout, or use smaller "
            f"batches.{advice}",
            "bad",
        )
    elif total_s > _WORTH_SAYING_S:
        how_long = f"{'at least' if is_least else 'about'} {waiting_time(total_s)}"
        progress.say(f"This will take {how_long}.{advice}", "warning")


def _forecasts(results: Results, job: Job) -> Iterator[_Forecast]:
    params = results.schedule.descriptions[job.workload.name].record.params
    set_up_s = _START_S + params.table_bytes / _FILLED_BYTES_PER_S
    is_on_cpu = job.settings.device == "cpu"
    is_fbgemm_vbe = is_on_cpu and job.backend == "fbgemm" and job.workload.layout == "vbe"
    for group in job.phase_groups():
        if not set(group) & set(results.open_phases(job)):
            continue
        call_s = _cpu_call_s(results, job, group) if is_on_cpu else 0.0
        metadata_s = params.batch_size.total * _FBGEMM_VBE_S_PER_BAG if is_fbgemm_vbe else 0.0
        sampling_s = max(1.25 * job.settings.time_s, job.workload.batches * (call_s + metadata_s))
        sampling_s = max(sampling_s, job.settings.min_samples * (call_s + metadata_s))
        seconds = set_up_s + sampling_s + _CALLS_BESIDE_SAMPLES * (call_s + metadata_s)
        yield _Forecast(
            job.case_id(group[0]), seconds, metadata_s > max(call_s, job.settings.time_s)
        )
        set_up_s = 0.0


def _cpu_call_s(results: Results, job: Job, group: PhaseGroup) -> float:
    described = results.schedule.descriptions[job.workload.name]
    if not trains(group):
        return described.traffic["forward"].total / _MOVED_BYTES_PER_S
    moving_s = described.traffic["step"].total / _MOVED_BYTES_PER_S
    return moving_s + described.lookups * _BACKWARD_S_PER_LOOKUP
