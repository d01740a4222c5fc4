"""Ranks side by side: a plan's counted load, a model's totals, and the times that `dist` took."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from embbench.analysis.caveats import is_cpu_vbe
from embbench.analysis.models import TimedModel, contenders, fullest_phases, models_of_several_calls
from embbench.analysis.stragglers import (
    LEAST_SAVING,
    balance_would_save_us,
    slowest_rank,
    stands_out_in,
    typical_times,
)
from embbench.analysis.summary import in_fullest_phase
from embbench.formats import OWNERS_HEADING
from embbench.lists import first_few, grouped, listed_up_to
from embbench.notes import missing_parts, sentences
from embbench.render.blocks import (
    BACKEND,
    PHASE,
    Block,
    Cells,
    Label,
    Row,
    Table,
    Text,
    View,
    if_known,
    table_of,
    warnings,
)
from embbench.render.views.results_table import backend_cell, interval_text
from embbench.render.views.rows import in_one_cell
from embbench.report.records import Case, Report
from embbench.units import counted, duration, size, times
from embbench.workload.summary import RankLoad, Sharding

_HOW_TOTALS_ADD_UP = (
    "A total adds up a rank's calls, each as often as it is made, and leaves out communication."
)
_OTHER_RANK_ON_A_GPU = (
    "On a GPU the ranks may be in another order, as times marked * are mostly CPU metadata work."
)

_LISTED_RANKS = 16
_NAMED_TABLES = 3
_LIST_WIDTH = 72
_COUNTED = (
    "Load is the bytes that a rank's lookups move. "
    "These are counted, not timed, and are of forward in one step."
)


def rank_table(report: Report, most_rows: int, *, details: bool) -> Table:
    """Without `details`, of each backend's fullest phase."""
    models = models_of_several_calls(report)
    is_named = len({model.name for model in models}) > 1
    rows = [
        row
        for model in (models if details else fullest_phases(models))
        if any(map(model.totals_us, model.ranks))
        for row in _totals(model, is_named)
    ]
    notes = [_HOW_TOTALS_ADD_UP] if rows else []
    if any(each.by_order_only and each.ranks[0].predicted_us for each in report.models):
        notes.append("The planner's times are for GPUs at full size, so compare the order only.")
    cases = _on_several_ranks(report)
    for case in cases if details else in_fullest_phase(cases):
        rows += _real_ranks(case)
    return table_of("Time by rank", rows, notes, most_rows, shared_by=["model", BACKEND, PHASE])


def _on_several_ranks(report: Report) -> list[Case]:
    return [case for case in report.timed_cases if case.ranks and case.ranks[0][1:]]


def _totals(model: TimedModel, is_named: bool) -> Iterator[Cells]:
    for rank in sorted(model.times().ranks, key=lambda rank: -(rank.median_us or 0)):
        # The planner prints each part of a time in whole milliseconds, or to one digit.
        predicted = f"about {rank.predicted_us / 1000:,.4g} ms" if rank.predicted_us else ""
        yield {
            Label("model"): model.name if is_named else None,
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


def plan_view(sharding: Sharding) -> View:
    """It ends in TOML, so that what is printed can be given back as a --plan."""
    loads = [load.lookup_bytes for load in sharding.ranks]
    balance = (
        f"Plan {sharding.plan}: rank {loads.index(max(loads))} has the heaviest load, "
        f"{times(max(loads) / fmean(loads) if any(loads) else 1)} the mean of "
        f"{counted(len(loads), 'rank')}, in counted bytes."
    )
    blocks: list[Block] = [
        Text(balance, "strong"),
        _load_table(sharding),
        *warnings(sentences(sharding.caveats)),
        Text("Save this output as a file for --plan. A list splits a table's columns."),
        Text(OWNERS_HEADING, "command"),
    ]
    for table, name in enumerate(sharding.table_names):
        # A CI log would have some uses of # changed.
        quoted = json.dumps(name, ensure_ascii=False).replace("#", r"\u0023")
        key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else quoted
        first, *rest = textwrap.wrap(
            _placement(sharding, table), _LIST_WIDTH, break_on_hyphens=False
        )
        blocks += [Text(line, "command") for line in (f"{key} = {first}", *rest)]
    return View(blocks, title=f"Plan {sharding.plan}")


def _placement(sharding: Sharding, table: int) -> str:
    kind, ranks = sharding.shardings[table], sharding.shard_owners[table]
    if kind in ("table-wise", "column-wise"):
        return str(ranks[0] if kind == "table-wise" else ranks)
    if kind in ("row-wise", "data-parallel") and ranks == list(range(sharding.world_size)):
        return f'"{kind}"'
    columns = sharding.column_shards[table]
    return f'{{sharding="{kind}",column_shards={columns},ranks={ranks}}}'


def _load_table(sharding: Sharding) -> Table:
    rows: list[Cells] = [
        {
            Label("rank"): str(load.rank),
            "lookups": load.lookups,
            "load": size(load.lookup_bytes),
            "sent": size(load.sent_bytes),
            "received": size(load.received_bytes),
            "table size": size(load.table_bytes),
            Label("tables"): first_few(_held(load, sharding), _NAMED_TABLES) or "none",
        }
        for load in sorted(sharding.ranks, key=lambda load: -load.lookup_bytes)
    ]
    title = f"Each rank's load under plan {sharding.plan}"
    return table_of(title, rows, [_COUNTED], _LISTED_RANKS)


def _held(load: RankLoad, sharding: Sharding) -> list[str]:
    """A rank's tables, with its share of their shards. Reports before 0.3 have no names."""
    groups = (group for group in sharding.replicas if load.rank in group)
    place, names = next(groups, range(sharding.world_size)).index(load.rank), []
    for table in load.tables:
        name = sharding.table_names[table] if sharding.table_names else f"t{table}"
        owners = sharding.shard_owners[table] if sharding.shard_owners else [place]
        held = owners.count(place)
        is_copy = sharding.shardings and sharding.shardings[table] == "data-parallel"
        names.append(name if held == len(owners) or is_copy else f"{held}/{len(owners)} of {name}")
    return names


def sharding_rows(sharding: Sharding) -> list[Row]:
    return [
        asdict(rank)
        | {
            "tables": len(rank.tables),
            "heaviest_features": ", ".join(rank.heaviest_features),
            "table_names": ", ".join(_held(rank, sharding)),
            "notes": in_one_cell(sharding.caveats),
        }
        for rank in sharding.ranks
    ]


def counted_load(report: Report) -> list[Table]:
    sharding = report.sharding
    return [_load_table(sharding)] if sharding and sharding.world_size > 1 else []


def stragglers(report: Report) -> list[Text]:
    cases = in_fullest_phase(_on_several_ranks(report))
    if cases and (missing := missing_parts(report.input_notes())):
        return [Text(f"Cannot tell which rank is the slowest. {missing[0].text}", "warning")]
    return [Text(f"{case.backend} {case.phase}: {_verdict(case)}") for case in cases]


def _verdict(case: Case) -> str:
    """It names no table, since a call's time does not follow the bytes that were counted."""
    rank, share = slowest_rank(case), balance_would_save_us(case) / case.time_us
    if share < LEAST_SAVING:
        return f"even kernel times would save less than {LEAST_SAVING:.0%}."
    if not stands_out_in(case):  # older reports store the slowest rank as a straggler regardless
        processes = counted(len(case.ranks), "process", "processes")
        return f"cannot tell from {processes} if rank {rank} is the slowest; more --processes may."
    return (
        f"the others wait for rank {rank}. Even kernel times would save up to "
        f"{duration(balance_would_save_us(case))}, or {share:.0%}. "
        f"The explain command, with this plan and --owner {rank}, times its tables."
    )
