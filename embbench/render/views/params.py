"""Params as blocks. A single matrix is a job of one step, which has no percentiles or drift."""

from collections.abc import Mapping, Sequence

from embbench.analysis.job_findings import (
    findings,
    lesser_findings,
    notable_features,
    unevenness,
    what_is_withheld,
)
from embbench.lists import listed
from embbench.render.blocks import (
    Cells,
    Label,
    Table,
    Text,
    View,
    cut_note,
    if_known,
    shaded,
    table_of,
    warnings,
    with_rows,
)
from embbench.report.stored_params import StoredParams
from embbench.units import counted, figure, percent, size, times
from embbench.workload.summary import (
    HOTTEST_ROWS,
    FeatureParams,
    Params,
    Stats,
    VbeSaving,
)

_LISTED_FEATURES, _FEATURES_IN_DETAIL, _LISTED_RANKS = 16, 40, 8
_LISTED_SAVINGS = 5
_MOST_WITH_FINDINGS = 8
_CALLS = "Batch sizes that each rank's tables receive"
EACH_WORKLOAD = "Batch sizes of each workload"


def params_page(stored: StoredParams, *, details: bool = False) -> View:
    workloads, models = stored.workloads, stored.whole_models()
    shows_each = details or len(workloads) == 1
    shown = models | workloads if shows_each else models
    summed_up = shown or workloads
    sentences = list(what_is_withheld(workloads.values()))
    for name, params in list(summed_up.items())[:_MOST_WITH_FINDINGS]:
        for sentence in (*findings(params), *(lesser_findings(params) if shown else ())):
            sentences.append(f"{name}: {sentence}" if len(summed_up) > 1 else sentence)
    blocks = [block for item in shown.items() for block in params_view(*item, details=details)]
    if not shows_each:
        blocks.append(suite_table(workloads, _CALLS if models else EACH_WORKLOAD))
    notes = warnings(note.text for note in stored.caveats)
    title = f"Batch sizes of {listed(workloads, 'workloads')}"
    return View(blocks, [Text(sentence, "strong") for sentence in sentences], notes, title=title)


def params_view(name: str, params: Params, *, details: bool) -> list[Table]:
    shows_one_step = details or not params.is_job
    numbers = notable_features(params, _FEATURES_IN_DETAIL if shows_one_step else _LISTED_FEATURES)
    features = [params.per_feature[number] for number in numbers]
    which = "features that vary most" if params.is_job else "features that vary or are largest"
    left_out = cut_note(len(numbers), params.features, which)
    blocks = [overall_table(name, params)]
    if params.is_job:
        blocks.append(_features_over_the_steps(features, left_out))
    if shows_one_step:
        blocks.append(_features_in_one_step(params, features, left_out, details))
        if 1 < params.ranks <= _LISTED_RANKS:
            blocks.append(_matrix(params, numbers))
    if params.ranks > 1 and not (params.worst and params.worst.rank is None):
        blocks.append(_ranks(params))
    savings = vbe_savings(params.vbe_savings, _FEATURES_IN_DETAIL if details else _LISTED_SAVINGS)
    return with_rows(*blocks, savings)


def overall_table(name: str, params: Params) -> Table:
    shape = f"{counted(params.features, 'feature')} x {counted(params.ranks, 'rank')}"
    notes = list(unevenness(params))
    if params.is_job:
        shape = f"{params.steps:,} steps of {shape}"
        notes.insert(0, f"Totals and bag sizes are of step {params.typical_step}.")
    elif len({batch.batch_size.total for batch in params.per_batch}) > 1:
        shape = f"the first of {len(params.per_batch)} batches, {shape}"
    elif params.typical_step:  # one step was picked from a job
        shape = f"step {params.typical_step}, {shape}"
    if params.table_bytes is not None:
        shape += f", {counted(params.tables, 'table')} ({size(params.table_bytes)} in all)"
    lookups = params.lookups if params.is_job else None
    measures = {"batch size": params.batch_size, "lookups": lookups, "bag size": params.bag_size}
    rows = (
        {Label(""): measure, **_spread(stats, params.is_job), "total": stats.total}
        for measure, stats in measures.items()
        if stats
    )
    return table_of(f"Workload {name}: {shape}", rows, [" ".join(notes)] if notes else [])


def suite_table(params: Mapping[str, Params], title: str) -> Table:
    """A line for each workload."""
    rows: list[Cells] = [
        {
            Label("workload"): name,
            "features x ranks": f"{each.features:,} x {each.ranks:,}",
            **_spread(each.batch_size, False),
            "bags": each.batch_size.total,
            "lookups": each.indices,
            "made in": f"{percent(each.frequency)} of steps" if each.frequency < 1 else None,
            "table memory": if_known(size, each.table_bytes),
        }
        for name, each in params.items()
    ]
    return table_of(title, rows)


def vbe_savings(savings: Sequence[VbeSaving], most_rows: int) -> Table:
    rows: list[Cells] = [
        {
            Label("feature"): saving.feature,
            "lookups": saving.lookups,
            "duplication": times(saving.duplication),
            "saved lookups": saving.saved_lookups,
            "saved exchange": size(saving.saved_bytes),
        }
        for saving in savings
    ]
    return table_of("What VBE would save in a step, on repeated bags", rows, most=most_rows)


def _spread(stats: Stats, with_percentiles: bool, mean: str = "mean") -> Cells:
    percentiles = ("p50", "p95", "p99") if with_percentiles else ()
    return {
        mean: figure(stats.mean),
        "std": if_known(figure, stats.std),
        "min": stats.min,
        **{name: if_known(figure, getattr(stats, name)) for name in percentiles},
        "max": stats.max,
    }


def _features_over_the_steps(features: list[FeatureParams], left_out: list[str]) -> Table:
    rows: list[Cells] = [
        {
            Label("feature"): feature.name,
            **_spread(feature.batch_size, True),
            "drift": if_known(times, feature.drift),
            "mean lookups": figure(feature.lookups.mean) if feature.lookups else None,
            "lookups drift": if_known(times, feature.lookups_drift),
        }
        for feature in features
    ]
    note = "Drift is the mean of the last tenth of the steps, divided by that of the first tenth."
    return table_of("Batch size per feature, over all steps", rows, [note, *left_out])


def _features_in_one_step(
    params: Params, features: list[FeatureParams], left_out: list[str], details: bool
) -> Table:
    def row(feature: FeatureParams) -> Cells:
        bags = feature.bag_size
        in_detail: Cells = {
            "table": feature.table_name,
            "rows": feature.rows,
            "dim": feature.dim,
            "bag std": if_known(figure, bags.std) if bags else None,
            f"in top {HOTTEST_ROWS} rows": if_known("{:.0%}".format, feature.hottest_share),
        }
        return {
            Label("feature"): feature.name,
            **({} if params.is_job else _spread(feature.batch_size, False, "batch mean")),
            "total": feature.batch_size.total,
            "bag mean": figure(bags.mean) if bags else None,
            "lookups": feature.indices,
            "unique rows": feature.unique_rows,
            "fitted zipf": if_known("{:.2f}".format, feature.zipf),
            **(in_detail if details else {}),
        }

    title = f"Per feature{_in_its_step(params)}"
    return table_of(title, map(row, features), left_out)


def _in_its_step(params: Params) -> str:
    return f", in step {params.typical_step}" if params.is_job else ""


def _matrix(params: Params, features: list[int]) -> Table:
    matrix = params.batch_size_per_feature_per_rank
    most = max(map(max, matrix))
    rows: list[Cells] = [
        {
            Label("feature"): params.per_feature[feature].name,
            **{f"r{rank}": shaded(bags, most) for rank, bags in enumerate(matrix[feature])},
        }
        for feature in features
    ]
    return table_of(f"Batch size by feature and rank{_in_its_step(params)}", rows)


def _ranks(params: Params) -> Table:
    busiest_first = sorted(
        enumerate(params.per_rank),
        key=lambda pair: (-(pair[1].busiest_in or 0), -pair[1].batch_size.mean),
    )
    rows: list[Cells] = [
        {
            Label("rank"): f"r{number}",
            **_spread(rank.batch_size, params.is_job),
            f"steps with most {params.work}": rank.busiest_in,
        }
        for number, rank in busiest_first
    ]
    title = "Batch size per rank" + ", over all steps" * params.is_job
    return table_of(title, rows, most=_LISTED_RANKS)
