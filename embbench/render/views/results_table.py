"""A report's cases as one table, and what they show in a sentence or two."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

from embbench.analysis.caveats import is_cpu_vbe, named, unequal_work
from embbench.analysis.models import call_labels
from embbench.analysis.summary import fastest_backends, in_fullest_phase, same_work
from embbench.lists import distinct, grouped, listed
from embbench.notes import sentences
from embbench.render.blocks import BACKEND, PHASE, Cells, Label, Table, Text, if_known, table_of
from embbench.report.records import Case, Interval, Report
from embbench.units import counted, duration, percent, rate, significant, size, times
from embbench.workload.spec import KERNEL_FIELDS, Workload
from embbench.workload.sweeps import swept_name

_ALWAYS_NAMED = {
    "pooling": "{} pooling",
    "weights_dtype": "{} rows",
    "output_dtype": "{} output",
    "optimizer": "{}",
}


def results_table(report: Report, cases: list[Case], *, details: bool = False) -> Table:
    """`cases` are those of the report that get a row, in their order."""
    names = distinct(case.workload for case in cases)
    records, labels = report.workloads, call_labels(report)
    titled = {name: labels.get(name) or unswept_name(report, name) for name in names}
    noun = "call" if labels.keys() >= set(names) else "workload"
    # A call's label has its swept values.
    swept = [field for name in names if name not in labels for field in records[name].swept]
    has_several = len(set(titled.values())) > 1
    groups, fastest = same_work(cases), fastest_backends(cases)
    firsts = _first_of_each_sweep(report)
    # On a CPU the figure holds the process's overhead, which is tens of megabytes.
    memory = "peak memory" if report.gpu else "process memory"

    def row(case: Case) -> Cells:
        record, work = records[case.workload], (case.workload, case.phase)
        frequency = record.in_model.frequency
        against_best = against_first = None
        if case.is_timed and work in fastest:
            ratio = case.time_us / min(rival.time_us for rival in groups[work])
            against_best = Text(times(ratio), "good" if case is fastest[work] else "plain")
        if case.id in firsts:
            against_first = times(case.time_us / firsts[case.id].time_us)
        measured: Cells = {
            "interval": interval_text(case.interval),
            "device": if_known(duration, case.device_median_us),
            "host": if_known(duration, case.host_median_us),
            "vs best": against_best,
            "vs first": against_first,
            "lookups/s": if_known(rate, case.lookups_per_s if details or swept else None),
            "GB/s": if_known(significant, case.gb_per_s),
            "unique GB/s": if_known(significant, case.unique_gb_per_s if details else None),
            memory: if_known(size, case.peak_memory_bytes),
        }
        return {
            Label(noun): titled[case.workload] if has_several else None,
            **{Label(field): record.swept.get(field) for field in swept},
            BACKEND: backend_cell(case),
            PHASE: case.phase,
            "made in": f"{percent(frequency)} of steps" if frequency < 1 else None,
            "median": _median(case),
            **(measured if case.is_timed else dict.fromkeys(measured)),
        }

    title = f"Results for {listed(titled.values(), f'{noun}s', most=1)}"
    tables = (report.sharding and report.sharding.table_settings) or [{}]
    specs = [records[name].spec | each for name in names for each in tables]
    uses = Counter(chain(*map(kernel_parts, specs)))
    if shared := [part for part in uses if uses[part] == len(specs)]:
        title += f": {', '.join(shared)}"
    return table_of(title, map(row, cases), _notes(cases, firsts))


def _median(case: Case) -> Text:
    if case.is_timed:
        return Text(duration(case.time_us), "strong")
    if case.simulated:
        return Text("meaningless", "warning")
    return Text(case.status, "bad" if case.status == "failed" else "warning")


def interval_text(interval: Interval | None) -> str:
    return f"{duration(interval.low_us)} - {duration(interval.high_us)}" if interval else ""


def backend_cell(*cases: Case) -> Text:
    """Of one backend's cases. The star is explained below the results."""
    if any(map(is_cpu_vbe, cases)):
        return Text(f"{cases[0].backend}*", "warning")
    return Text(cases[0].backend)


def kernel_parts(spec: dict[str, Any]) -> list[str]:
    """The kernel's chief settings, and any other that is not the default."""
    return [
        _ALWAYS_NAMED.get(name, name + "={}").format(spec[name])
        for name in KERNEL_FIELDS
        if name in spec and (name in _ALWAYS_NAMED or spec[name] != getattr(Workload, name))
    ]


def unswept_name(report: Report, workload: str) -> str:
    return workload.removesuffix(swept_name("", report.workloads[workload].swept))


def in_order(report: Report) -> list[Case]:
    """Keeps the cases of a workload, or of a sweep, together: by phase, then by backend."""
    groups = [report.cases]
    for key in (
        lambda case: unswept_name(report, case.workload),
        attrgetter("phase"),
        attrgetter("backend"),
    ):
        groups = [part for group in groups for part in grouped(group, key).values()]
    return list(chain(*groups))


def _first_of_each_sweep(report: Report) -> dict[str, Case]:
    """For each swept case, the one with the first values, the same backend and the same phase."""
    firsts: dict[tuple[str, str, str], Case] = {}
    return {
        case.id: firsts.setdefault(
            (unswept_name(report, case.workload), case.backend, case.phase), case
        )
        for case in report.cases
        # Two ranks' calls of one name hold different tables.
        if case.is_timed
        and (swept := report.workloads[case.workload].swept)
        and "owner" not in swept
    }


def _notes(cases: list[Case], firsts: dict[str, Case]) -> Iterator[str]:
    timed = [case for case in cases if case.is_timed]
    if timed:
        fewest = min(timed, key=lambda case: len(case.samples_us))
        method = "Results are verified in float64."
        if fewest.interval:
            method += (
                f" A time is the median of {len(fewest.samples_us):,} fresh processes, "
                f"with a {fewest.interval.confidence:.0%} interval."
            )
        yield method
    yield from sentences(unequal_work(same_work(cases).values(), '"vs best"'))
    if pairs := [(firsts[case.id], case) for case in cases if case.id in firsts]:
        yield '"vs first" divides each time by the first one that its sweep measured.'
        yield from sentences(unequal_work(pairs, '"vs first"'))
    if by_device := [case.phase for case in timed if case.rate_clock == "device"]:
        yield f"In {listed(by_device)}, rates are over the device's time and not the call's."


def headline(cases: list[Case]) -> list[Text]:
    """Which backend is the fastest, or the times where none has a rival."""
    text = " ".join(_wins(cases)) or " ".join(_times(cases))
    return [Text(text, "strong")] if text else []


def shortfalls(report: Report) -> Iterator[Text]:
    cases = report.cases
    if declined := sum(case.status == "unsupported" for case in cases):
        yield Text(f"{declined:,} of {counted(len(cases), 'case')} could not run.", "warning")
    if failed := [case.id for case in cases if case.status == "failed"]:
        yield Text(f"Failed: {named(failed)}.", "bad")
    if not report.complete:
        yield Text("Incomplete: the run stopped early, so cases or processes are missing.", "bad")


def _wins(cases: list[Case]) -> Iterator[str]:
    """There is a contest for each workload and phase."""
    winners = fastest_backends(cases)
    is_one_workload = len({case.workload for case in cases}) == 1
    for backend, won in grouped(
        winners, lambda work: getattr(winners[work], "backend", "")
    ).items():
        where = f"{len(won):,} of {counted(len(winners), 'comparison')}"
        if is_one_workload:
            where = listed(phase for _, phase in won)
        if backend:
            name = backend_cell(*(case for case in cases if case.backend == backend)).text
            yield f"{name} is the fastest in {where}."
        else:
            yield f"Cannot tell which backend is the fastest in {where}; more --processes may."


def _times(cases: list[Case]) -> Iterator[str]:
    for of_backend in grouped(in_fullest_phase(cases), lambda case: case.backend).values():
        quickest, *others = map(duration, sorted(case.time_us for case in of_backend))
        span = f"from {quickest} to {others[-1]}" if others else quickest
        yield f"{backend_cell(*of_backend).text} {of_backend[0].phase} takes {span}."
