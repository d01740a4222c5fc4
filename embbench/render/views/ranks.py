"""Ranks side by side: a model's totals, or the times that `dist` took on real ranks."""

from collections.abc import Iterator
from statistics import fmean

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.models import TimedModel, contenders, fullest_phases, models_of_several_calls
from embbench.analysis.stragglers import headline_cases, typical_times
from embbench.lists import grouped, listed_up_to
from embbench.render.blocks import (
    Cells,
    Table,
    Text,
    capped_table,
    if_known,
    label_column,
)
from embbench.render.views.results_table import BACKEND, PHASE, backend_cell, interval_text
from embbench.report.records import Case, Report
from embbench.units import duration, size, times

_HOW_TOTALS_ADD_UP = (
    "A total adds up a rank's calls, each as often as it is made, and leaves out communication."
)
_OTHER_RANK_ON_A_GPU = (
    "On a GPU the ranks may be in another order, as times marked * are mostly CPU metadata work."
)


def rank_table(report: Report, most_rows: int, *, details: bool) -> Table:
    """Without `details`, of each backend's fullest phase."""
    models = models_of_several_calls(report)
    is_named = len({model.name for model in models}) > 1
    groups = [
        list(_totals(model, is_named))
        for model in (models if details else fullest_phases(models))
        if any(map(model.totals_us, model.ranks))
    ]
    notes = [_HOW_TOTALS_ADD_UP] if groups else []
    if any(each.by_order_only and each.ranks[0].predicted_us for each in report.models):
        notes.append("The planner's times are for GPUs at full size, so compare the order only.")
    groups += [list(_real_ranks(case)) for case in headline_cases(report, every_phase=details)]
    return capped_table("Time by rank", groups, most_rows, notes)


def _totals(model: TimedModel, is_named: bool) -> Iterator[Cells]:
    for rank in sorted(model.times().ranks, key=lambda rank: -(rank.median_us or 0)):
        # The planner prints each part of a time in whole milliseconds, or to one digit.
        predicted = f"about {rank.predicted_us / 1000:,.4g} ms" if rank.predicted_us else ""
        yield {
            label_column("model"): model.name if is_named else None,
            BACKEND: backend_cell(*model.cases),
            PHASE: model.phase,
            "rank": str(rank.owner),
            "calls": rank.calls,
            "total": if_known(duration, rank.median_us) or Text("incomplete", "warning"),
            "interval": interval_text(rank.interval),
            "table memory": if_known(size, rank.table_bytes),
            "planner's time": predicted,
        }


def _real_ranks(case: Case) -> Iterator[Cells]:
    for rank, time in sorted(enumerate(typical_times(case)), key=lambda pair: -pair[1].lookup_us):
        yield {
            BACKEND: backend_cell(case),
            PHASE: case.phase,
            "rank": str(rank),
            "kernel": duration(time.lookup_us),
            "exchange": duration(time.exchange_us),
            "waiting": duration(time.waiting_us),
        }


def model_findings(report: Report) -> Iterator[Text]:
    """For each model: the slowest rank on each backend, and the memory."""
    fullest = fullest_phases(models_of_several_calls(report))
    by_name = grouped(fullest, lambda model: model.name)
    for name, models in by_name.items():
        where = f"{name}, " if len(by_name) > 1 else ""
        if missing := models[0].missing:
            yield Text(
                f"{where}Cannot tell which rank is the slowest. {missing[0].text}", "warning"
            )
            continue
        for model in models:
            yield Text(f"{where}{model.backend} {model.phase}: {_slowest(model)}", "strong")
        if most := max(model.most_table_bytes if model.slowest_us() else 0 for model in models):
            yield Text(
                f"{where}Memory: a rank's tables take up to {size(most)}, without optimizer state."
            )
    if any(model.slowest_us() and any(map(is_cpu_vbe, model.cases)) for model in fullest):
        yield Text(_OTHER_RANK_ON_A_GPU, "warning")


def _slowest(model: TimedModel) -> str:
    summary, ranks = model.times(), len(model.ranks)
    if not model.slowest_us():
        return "cannot tell the slowest rank's time, as not every call was timed."
    totals_us = [rank.median_us or 0 for rank in summary.ranks]
    if ranks == 1:
        (only,) = summary.ranks
        return f"the {only.calls:,} calls of rank {only.owner} take {duration(totals_us[0])}."
    total = f"{duration(max(totals_us))}, or {times(max(totals_us) / fmean(totals_us))} the mean"
    text = (
        f"rank {summary.slowest_rank} is the slowest of the {ranks:,} measured. "
        f"Its tables take {total}."
    )
    if summary.slowest_rank is None:
        close = contenders(model)
        among = "" if len(close) == ranks else f" of {listed_up_to(close)}"
        text = (
            f"the slowest of {ranks:,} timed ranks takes {total}. "
            f"Cannot tell which{among}; more --processes may."
        )
    if summary.predicted_slowest_rank is not None:
        text += f" The planner expects rank {summary.predicted_slowest_rank} to be the slowest."
    if summary.rank_correlation is not None:
        text += f" Measured and planned order correlate at {summary.rank_correlation:.2f}."
    return text
