"""The output of `params`: the findings on a job of many steps, and the tables behind them."""

from collections.abc import Iterator

from embbench.analysis.job_findings import drifting_features, late_features, notable_features
from embbench.render.blocks import Block, Column, Table, Text, label_column
from embbench.render.view import View
from embbench.render.views.params import (
    cut_note,
    feature_table,
    largest,
    params_view,
    size_grid,
    suite_table,
    unevenness,
)
from embbench.report.stored_params import StoredParams
from embbench.units import counted, figure, listed, percent, times
from embbench.workload.summary import OwnerLoad, Params, Stats, WorstStep

_LISTED_FEATURES, _LISTED_RANKS, _GRID_ROWS = 16, 8, 8
_NAMED_DRIFTS = 2
_MOST_WITH_FINDINGS = 8
_CALLS = "Batch sizes that each rank's tables receive"
_SIZE_COLUMNS = [
    Column("mean"),
    Column("std"),
    Column("min", expendable=2),
    Column("p50", expendable=3),
    Column("p95"),
    Column("p99", expendable=1),
    Column("max"),
]


def params_page(stored: StoredParams, *, details: bool = False) -> View:
    workloads, described = stored.workloads, stored.models_first()
    models = {name: params for name, params in described.items() if name not in workloads}
    summed_up = described if details else models or workloads
    findings = [
        Text(f"{name}: {sentence}" if len(summed_up) > 1 else sentence, "strong")
        for name, params in list(summed_up.items())[:_MOST_WITH_FINDINGS]
        # The table of a suite says as much of a single matrix.
        if params.worst or details or len(workloads) == 1
        for sentence in _findings(params)
    ]
    blocks: list[Block] = [
        suite_table(workloads, title=_CALLS) if models else suite_table(workloads)
    ]
    if len(workloads) == 1 or details:
        blocks = [block for item in workloads.items() for block in _blocks(*item, details)]
    blocks[:0] = [block for item in models.items() for block in _blocks(*item, details)]
    notes = [Text(note.text, "warning") for note in stored.caveats]
    return View(
        blocks, findings, notes, title=f"Batch sizes of {listed(list(workloads), 'workloads')}"
    )


def _findings(params: Params) -> Iterator[str]:
    if params.worst is None:
        yield _spread(params)
    else:
        yield _worst_step(params, params.worst)
        yield f"{_drift(params)} {_busiest_rank(params)}".rstrip()
    if len(params.per_owner) > 1:
        yield _busiest_owner(params.per_owner)


def _worst_step(params: Params, worst: WorstStep) -> str:
    unit = params.work
    whose = "the mean rank" if worst.rank is None else f"rank {worst.rank}"
    who, work, typical_work = f"{whose}'s batch has", worst.work, worst.typical_work
    # A sharded model's worst step is chosen by the ranks that hold the tables.
    if params.per_owner:
        owner = max(params.per_owner, key=lambda own: own.in_worst_step)
        who, work = f"rank {owner.rank}'s tables serve", owner.in_worst_step
        typical_work = max(own.in_typical_step for own in params.per_owner)
    if work <= typical_work:
        return f"No step is worse than the typical one, step {params.typical_step}."
    # A single column may be the sum of all ranks' batches, or any one rank's.
    subject = f"In {whose}'s batch, feature" if params.ranks > 1 else "Feature"
    return (
        f"Step {params.worst_step} is the worst of {params.steps:,}: {who} {work:,.0f} {unit}, "
        f"against {typical_work:,.0f} on the busiest rank of a typical step. "
        f"{subject} {worst.feature} rose most, from its usual "
        f"{worst.usual_feature_work:,.0f} {unit} to {worst.feature_work:,.0f}."
    )


def _busiest_owner(owners: list[OwnerLoad]) -> str:
    busiest = max(owners, key=lambda own: own.lookups)
    if all(own.lookups == busiest.lookups for own in owners):
        return f"The tables of all {len(owners):,} ranks serve the same number of lookups."
    mean = sum(own.lookups for own in owners) / len(owners)
    return (
        f"Rank {busiest.rank}'s tables serve the most lookups, {times(busiest.lookups / mean)} "
        f"the mean of {len(owners):,} ranks. `embbench explain` times them."
    )


def _spread(params: Params) -> str:
    sizes = params.batch_size
    if sizes.min == sizes.max:
        return f"Every batch size is {sizes.max:,}."
    heaviest = max(params.per_feature, key=lambda feature: feature.batch_size.total)
    spread = f"Batch sizes run from {sizes.min:,} to {sizes.max:,}"
    totals = [feature.batch_size.total for feature in params.per_feature]
    if len(totals) > 1 and totals.count(heaviest.batch_size.total) == 1:
        share = percent(heaviest.batch_size.total / sizes.total)
        spread += f", and feature {heaviest.name} has {share} of the bags"
    return f"{spread}. {unevenness(params)}".rstrip()


def _drift(params: Params) -> str:
    drifting = late_features(params) + drifting_features(params)
    if not drifting:
        return "No feature clearly grows or shrinks over the job."
    changes = [f"{each.name} {_change(each.drift)}" for each in drifting[:_NAMED_DRIFTS]]
    if others := len(drifting) - len(changes):
        changes.append(counted(others, "other feature drifts", "other features drift"))
    return f"Over the job, {listed(changes)}."


def _change(drift: float | None) -> str:
    if drift is None:
        return "grows from no samples"
    return f"{'grows' if drift > 1 else 'shrinks'} to {times(drift)} its size"


def _busiest_rank(params: Params) -> str:
    if params.ranks == 1 or params.per_rank[0].busiest_in is None:
        return ""
    if params.busiest_rank is None:
        return "No rank's own batch is consistently the largest."
    steps = params.per_rank[params.busiest_rank].busiest_in
    return (
        f"Rank {params.busiest_rank}'s own batch has the most {params.work} in {steps:,} of "
        f"{params.steps:,} steps."
    )


def _blocks(name: str, params: Params, details: bool) -> list[Block]:
    if params.worst is None:
        return params_view(name, params, details=details, with_unevenness=False)
    shape = f"{counted(params.features, 'feature')} x {counted(params.ranks, 'rank')}"
    overall = Table(
        f"Workload {name}: {params.steps:,} steps of {shape}",
        [label_column(""), *_SIZE_COLUMNS],
        [["batch size", *_figures(params.batch_size)]],
        [
            f"The typical step is number {params.typical_step}, with {params.batch_size.total:,} "
            f"bags. {unevenness(params)}".rstrip()
        ],
    )
    blocks: list[Block] = [overall, _features(params)]
    if params.ranks > 1:
        if params.worst.rank is not None:
            blocks.append(_ranks(params))
        blocks.append(size_grid(params, _GRID_ROWS))
    return [*blocks, feature_table(params, details=True)] if details else blocks


def _figures(stats: Stats) -> list[str]:
    percentiles = (figure(value or 0) for value in (stats.p50, stats.p95, stats.p99))
    return [figure(stats.mean), figure(stats.std), f"{stats.min:,}", *percentiles, f"{stats.max:,}"]


def _features(params: Params) -> Table:
    shown = [params.per_feature[n] for n in notable_features(params, _LISTED_FEATURES)]
    rows: list[list[str | Text]] = [
        [
            feature.name,
            *_figures(feature.batch_size),
            "" if feature.drift is None else times(feature.drift),
        ]
        for feature in shown
    ]
    notes = [
        "Drift is the mean of the last tenth of the steps, divided by that of the first tenth.",
        *cut_note(len(shown), params.features, "features that changed most or are largest"),
    ]
    columns = [label_column("feature"), *_SIZE_COLUMNS, Column("drift")]
    return Table("Batch size per feature, over all steps", columns, rows, notes)


def _ranks(params: Params) -> Table:
    shown = largest([rank.busiest_in or 0 for rank in params.per_rank], _LISTED_RANKS)
    rows: list[list[str | Text]] = [
        [
            f"r{rank}",
            *_figures(params.per_rank[rank].batch_size),
            counted(params.per_rank[rank].busiest_in or 0, "step"),
        ]
        for rank in shown
    ]
    columns = [label_column("rank"), *_SIZE_COLUMNS, Column("busiest in")]
    notes = cut_note(len(shown), params.ranks, "ranks that are most often the busiest")
    return Table("Batch size per rank, over all steps", columns, rows, notes)
