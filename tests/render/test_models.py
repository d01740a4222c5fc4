"""A model gets one answer, on one screen."""

from dataclasses import replace

import pytest

from embbench.analysis.findings import findings
from embbench.analysis.models import call_labels
from embbench.notes import InputNote, Note
from embbench.render.views.report import report_view
from embbench.report.records import Deduplication, Explanation
from embbench.version import METHOD
from embbench.workload.summary import Prediction, Shard, VbeSaving
from tests.support.reports import case, model_report, report, saved

MODULES = {"ebc": "row-wise", "user": "table-wise", "context": "data-parallel", "events": "grid"}
PHASES = ("forward", "backward", "step")


def changed(stored, **fields):
    """Each field of a workload's record is given by a function of its name and the record."""
    workloads = {
        name: replace(record, **{key: value(name, record) for key, value in fields.items()})
        for name, record in stored.workloads.items()
    }
    return replace(stored, workloads=workloads)


def with_shards(name, record):
    module = name.split(".")[1]
    shard = Shard(f"{module}_table", module, 4, rows=9, sharding=MODULES[module])
    return replace(record.part, origins=(shard,))


def nightly(**keywords):
    """Rank 5's `ebc` is ten times as slow as any other call."""
    ranks = {
        rank: {
            module: [time * (10 if (rank, module) == (5, "ebc") else 1) for time in (70, 100, 130)]
            for module in MODULES
        }
        for rank in range(8)
    }
    stored = model_report(ranks, phases=PHASES, peak_memory_bytes=10**6, **keywords)
    return changed(replace(stored, method=METHOD), part=with_shards)


def cells(table, title):
    number = table.columns.index(title)
    return [row[number].text for row in table.rows]


@pytest.mark.parametrize("backends", [("torch",), ("fbgemm", "torch")])
def test_a_nightly_job_fits_fifty_lines_with_each_note_once(cli, tmp_path, backends):
    notes = [InputNote.ENDED_EARLY.note(), InputNote.IDS_BORROWED.note(steps="3")]
    path = saved(tmp_path / "r.json", nightly(backends=backends, notes=notes))
    shown = cli("show", path)
    assert shown.out.startswith(
        f"{backends[0]} step: rank 5 is the slowest of the 8 measured. "
        "Its tables take 1.30 ms, or 2.54x the mean."
    )
    assert "Memory: a rank's tables take up to 12.8 kB," in shown.said
    assert len(shown.out.splitlines()) <= 45  # which leaves room for the messages on progress
    assert [shown.said.count(note.text) for note in notes] == [1, 1]
    details = cli("show", path, "--details", "--format=markdown").out
    assert details.count("events, grid, rank 7") == len(PHASES) * len(backends)


def test_the_ranks_come_first_and_then_the_calls_that_add_most():
    ranks, calls = report_view(nightly(frequencies={"ebc": 0.5})).results
    assert (cells(ranks, "rank")[0], cells(ranks, "total")[:2]) == ("5", ["800 us", "350 us"])
    assert cells(calls, "call")[:2] == ["ebc, row-wise, rank 5", "user, table-wise, rank 0"]
    assert cells(calls, "made in")[:2] == ["50.0% of steps", ""]
    assert set(cells(calls, "phase")) == {"step"}


def test_calls_that_would_share_a_label_get_their_first_table():
    def alike(name, record):
        return replace(record.part, origins=(Shard(name[2], "ebc", 4, rows=9),))

    stored = model_report({0: {"a": [1], "b": [1]}, 1: {"c": [1]}})
    assert call_labels(stored) == {}
    assert list(call_labels(changed(stored, part=alike)).values()) == [
        "ebc, table-wise, a, rank 0",
        "ebc, table-wise, b, rank 0",
        "ebc, table-wise, rank 1",
    ]


@pytest.mark.parametrize(
    ("ranks", "answer"),
    [
        (
            {0: {"a": [90] * 5}, 1: {"a": [10] * 5}, 2: {"a": [89] * 5}},
            "the slowest of 3 timed ranks takes 90.0 us, or 1.43x the mean. "
            "Cannot tell which of 0 and 2; more --processes may.",
        ),
        (
            {0: {"a": [10], "b": []}, 1: {"a": [90]}},
            "cannot tell the slowest rank's time, as not every call was timed.",
        ),
        ({3: {"a": [10], "b": [20]}}, "the 2 calls of rank 3 take 30.0 us."),
    ],
)
def test_an_answer_that_names_no_rank(ranks, answer):
    assert report_view(model_report(ranks)).conclusion[0].text == f"torch step: {answer}"


def test_what_a_model_lacks_is_its_answer_and_is_said_once():
    note = Note(InputNote.MISSING_MODULES.kind, "Rank 0 lacks a module.")
    view = report_view(model_report({0: {"a": [1] * 5}, 1: {"a": [9] * 5}}, notes=[note]))
    assert [line.text for line in view.conclusion] == [
        f"Cannot tell which rank is the slowest. {note.text}"
    ]
    (calls,) = view.results
    assert cells(calls, "median") == ["1.00 us", "9.00 us"] and not view.notes


def test_a_planners_time_is_shown_as_rounded():
    stored = changed(
        model_report({0: {"a": [1] * 5}, 1: {"a": [9] * 5}}),
        part=lambda _, record: replace(record.part, prediction=Prediction(2345, 300, 1000)),
    )
    assert cells(report_view(stored).results[0], "planner's time") == ["about 1.3 ms"] * 2


def test_a_note_names_its_workloads_and_stands_only_where_it_matters():
    substitute = Note(InputNote.CAPTURED_OPTIMIZER.kind, "It has Adam.")
    notes = {"a": [Note("x", "Of two."), substitute], "b": [Note("x", "Of two.")], "c": []}
    stored = changed(
        report(*(case([1] * 5, workload=name) for name in notes)),
        caveats=lambda name, _: [*notes[name], Note("y", "Of all.")],
    )
    assert [note.text for note in report_view(stored).notes] == ["a and b: Of two.", "Of all."]


def test_a_screen_shows_every_kind_of_note_and_counts_the_rest():
    stored = changed(nightly(), caveats=lambda name, _: [Note("x", f"{name}."), Note("y", "Y.")])
    texts = [note.text for note in report_view(stored).notes]
    assert texts[2:4] == ["--details shows 30 more of that kind.", "Y."]


def test_a_reason_says_which_calls_it_is_about():
    ranks = {rank: {"ebc": [1] * 5, "events": []} for rank in range(2)}
    (reason,) = report_view(model_report(ranks, phases=PHASES)).notes
    assert reason.text == "m.events.rank0/torch/forward and 5 other cases: unsupported: no"


@pytest.mark.parametrize(("feature", "is_timed"), [("f0", True), ("country", False)])
def test_a_saving_and_a_verdict_on_vbe_say_what_each_is_about(feature, is_timed):
    times = (900, 100, 0.11, 0.1, 0.12)
    contest = Deduplication("m.ebc.rank5", "torch", "step", *times, 8, 8, 1.0, None, True, "")
    savings = [VbeSaving(feature, 6.4, 128, 108, 0)]
    saving, verdict = findings(
        nightly(), Explanation("", deduplication=[contest], vbe_savings=savings)
    )
    assert saving.endswith("That feature was not timed with VBE.") != is_timed
    assert verdict == (
        "torch step: VBE does not pay, at 0.110x the speed of looking every sample up, in "
        "m.ebc.rank5, whose duplication is 1.00x."
    )
