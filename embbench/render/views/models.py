"""A model's ranks as blocks: each one's total, beside the planner's prediction."""

from collections.abc import Iterator

from embbench.render.blocks import Column, Table, Text, label_column
from embbench.render.views.params import cut_note, largest
from embbench.render.views.results_table import interval_text
from embbench.report.records import ModelTimes, OwnerTotal
from embbench.units import counted, duration

_LISTED_RANKS = 16


def totals_tables(models: list[ModelTimes]) -> Iterator[Table]:
    for name in dict.fromkeys(one.model for one in models):
        yield _totals(name, [one for one in models if one.model == name])


def _totals(name: str, models: list[ModelTimes]) -> Table:
    columns = [
        label_column("backend"),
        label_column("phase"),
        Column("rank"),
        Column("calls", expendable=2),
    ]
    columns += [Column("total"), Column("interval", expendable=1), Column("order")]
    notes = ["A total is one call of each of the rank's kernels, without communication."]
    is_predicted = any(rank.predicted_us is not None for one in models for rank in one.ranks)
    if is_predicted:
        columns += [Column("predicted"), Column("its order")]
        notes[0] += (
            " The prediction is the planner's compute time, or its total if it gives no parts."
        )
        if any(one.by_order_only for one in models):
            notes.append(
                "These times are scaled or from a CPU, so compare the two by rank order only."
            )
        else:
            columns.append(Column("total/predicted"))
    rows = [row[: len(columns)] for model in models for row in _rows(model)]
    notes += cut_note(_LISTED_RANKS, max(len(one.ranks) for one in models), "slowest ranks")
    return Table(f"Total for each rank of {name}", columns, rows, notes)


def _rows(model: ModelTimes) -> Iterator[list[str | Text]]:
    measured = [rank.median_us for rank in model.ranks]
    predicted = [rank.predicted_us for rank in model.ranks]
    shown = largest([time or 0 for time in measured], _LISTED_RANKS)
    for number in shown:
        rank = model.ranks[number]
        names = [model.backend, model.phase] if number == shown[0] else ["", ""]
        yield [
            *names,
            str(rank.owner),
            str(rank.calls),
            _total(rank, is_slowest=rank.owner == model.slowest_rank),
            interval_text(rank.interval) if rank.median_us else "",
            _order(rank.median_us, measured),
            "" if rank.predicted_us is None else duration(rank.predicted_us),
            _order(rank.predicted_us, predicted),
            f"{rank.median_us / rank.predicted_us:.2f}x"
            if rank.median_us and rank.predicted_us
            else "",
        ]


def _total(rank: OwnerTotal, *, is_slowest: bool) -> Text:
    if rank.median_us is None:
        return Text("incomplete", "warning")
    return Text(duration(rank.median_us), "strong" if is_slowest else "plain")


def _order(time_us: float | None, all_us: list[float | None]) -> str:
    """1 is the slowest."""
    return "" if time_us is None else str(1 + sum((other or 0) > time_us for other in all_us))


def slowest_ranks(models: list[ModelTimes]) -> Iterator[Text]:
    """For each model and backend, in the last phase, which holds most of the work."""
    last = {(one.model, one.backend): one for one in models if one.slowest_rank is not None}
    is_one_model = len({model for model, _ in last}) == 1
    for one in last.values():
        timed = {rank.owner: rank.median_us for rank in one.ranks if rank.median_us}
        slowest_us = max(timed.values())
        where = "" if is_one_model else f"{one.model}, "
        text = (
            f"{where}{one.backend} {one.phase}: rank {one.slowest_rank} is the slowest of the "
            f"{len(timed)} measured, at {duration(slowest_us)}, "
            f"{slowest_us * len(timed) / sum(timed.values()):.2f}x their mean"
        )
        rounds = f"{one.slowest_in} of {counted(one.rounds, 'round')}"
        is_steady = one.slowest_in == one.rounds > 1
        text += f", in {rounds}."
        if not is_steady:
            text = (
                f"{where}{one.backend} {one.phase}: no rank is clearly the slowest of the "
                f"{len(timed)} measured. The longest total is {duration(slowest_us)}."
            )
        if one.predicted_slowest_rank is not None:
            text += f" The planner expects rank {one.predicted_slowest_rank}."
        if one.rank_correlation is not None:
            text += f" The two orders correlate at {one.rank_correlation:.2f}."
        yield Text(text)
