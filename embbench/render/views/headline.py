"""What a run found, in a sentence or two."""

from collections import Counter
from collections.abc import Iterator

from embbench.analysis.caveats import named
from embbench.analysis.summary import fastest_backends, same_work
from embbench.render.blocks import Text
from embbench.render.views.results_table import marked_backend
from embbench.render.views.sweeps import sweeps_of
from embbench.report.records import Case, Report
from embbench.units import counted, duration, listed, times


def headline(report: Report, *, has_own_findings: bool) -> Iterator[Text]:
    """A model's findings on its ranks say more than the range of its calls' times would."""
    timed = [case for case in report.cases if case.is_timed]
    if len({case.workload for case in timed}) == 1:
        sentences = [*_leads(timed), *_times(timed)]
    else:
        sentences = [*([] if has_own_findings else _ranges(report, timed)), *_wins(timed)]
    if sentences:
        yield Text(" ".join(sentences), "strong")


def shortfalls(report: Report) -> Iterator[Text]:
    """What has no time, and why."""
    cases = report.cases
    if simulated := [case.id for case in cases if case.simulated and case.status == "ok"]:
        yield Text(f"Verified, but not timed: {named(simulated)}.", "warning")
    if declined := sum(case.status == "unsupported" for case in cases):
        yield Text(f"{declined:,} of {counted(len(cases), 'case')} could not run.", "warning")
    if failed := [case.id for case in cases if case.status == "failed"]:
        yield Text(f"Failed: {named(failed)}.", "bad")
    if not report.complete:
        yield Text("Incomplete: the run stopped early, so cases or processes are missing.", "bad")


def _time_us(case: Case) -> float:
    return case.median_us or 0


def _leads(cases: list[Case]) -> Iterator[str]:
    """Of one workload: by how much the fastest backend leads the next, in each phase."""
    groups = same_work(cases)
    leads: dict[tuple[str, str], list[tuple[str, str]]] = {}
    close = []
    for (workload, phase), winner in fastest_backends(cases).items():
        if winner is None:
            close.append(phase)
            continue
        _, second, *slower = sorted(groups[workload, phase], key=_time_us)
        rival = f"the next, {marked_backend(second)}," if slower else marked_backend(second)
        lead = times(_time_us(second) / _time_us(winner))
        leads.setdefault((marked_backend(winner), rival), []).append((lead, phase))
    for (backend, rival), ((lead, phase), *others) in leads.items():
        clauses = [f"{lead} as fast as {rival} in {phase}", *map(" in ".join, others)]
        yield f"{backend} is {listed(clauses)}."
    if close:
        yield f"No backend is clearly the fastest in {' or '.join(close)}."


def _times(cases: list[Case]) -> Iterator[str]:
    """Of one workload: the phases that only one backend ran."""
    alone: dict[str, list[str]] = {}
    for case, *others in same_work(cases).values():
        if not others:
            clause = f"{duration(_time_us(case))} in {case.phase}"
            alone.setdefault(marked_backend(case), []).append(clause)
    for backend, clauses in alone.items():
        yield f"{backend} takes {listed(clauses)}."


def _ranges(report: Report, cases: list[Case]) -> Iterator[str]:
    """Of several workloads: each backend's quickest and slowest, in its fullest phase."""
    is_one_sweep = [len(swept) for swept in sweeps_of(report).values()] == [len(report.cases)]

    def placed(case: Case) -> str:
        swept = report.workloads[case.workload].swept
        values = ", ".join(f"{field}={value}" for field, value in swept.items())
        return f"{duration(_time_us(case))} ({values if is_one_sweep else case.workload})"

    for backend in dict.fromkeys(case.backend for case in cases):
        own = [case for case in cases if case.backend == backend]
        phase = "step" if any(case.phase == "step" for case in own) else own[0].phase
        quickest, *others = sorted((case for case in own if case.phase == phase), key=_time_us)
        span = f"from {placed(quickest)} to {placed(others[-1])}" if others else placed(quickest)
        yield f"{marked_backend(quickest)} {phase} takes {span}."


def _wins(cases: list[Case]) -> Iterator[str]:
    winners = list(fastest_backends(cases).values())
    wins = Counter(marked_backend(winner) for winner in winners if winner).most_common()
    if not wins:
        yield from ["No backend is clearly the fastest."] if winners else []
        return
    (backend, count), *others = wins
    clauses = [f"{backend} is the fastest in {count:,} of {counted(len(winners), 'comparison')}"]
    clauses += [f"{backend} in {count:,}" for backend, count in others]
    rest = "; the rest are too close to call" if None in winners else ""
    yield f"{listed(clauses)}{rest}."
