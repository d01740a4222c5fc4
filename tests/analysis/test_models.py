from dataclasses import replace

import numpy as np
import pytest

from embbench.analysis.models import contenders, timed_models
from embbench.notes import INCOMPLETE_KINDS, Note
from tests.support.reports import model_report

LACKING = [Note(kind, "Lacks a part.") for kind in sorted(INCOMPLETE_KINDS)]


def test_a_call_counts_as_often_as_it_is_made():
    calls = {0: {"a": [10] * 5, "rare": [1000] * 5}, 1: {"a": [100] * 5}}
    (times,) = model_report(calls, frequencies={"rare": 0.02}).models
    assert [rank.median_us for rank in times.ranks] == [30, 100]
    assert times.slowest_rank == 1


@pytest.mark.parametrize("note", LACKING, ids=lambda note: note.kind)
def test_a_model_that_is_not_whole_has_no_slowest_rank(note):
    stored = model_report({0: {"a": [10] * 5}, 1: {"a": [100] * 5}}, notes=[note])
    (model,) = timed_models(stored)
    assert (stored.models[0].slowest_rank, model.slowest_us(), model.missing) == (None, [], [note])


def test_a_rank_with_an_untimed_call_leaves_the_slowest_unknown():
    calls = {0: {"a": [10] * 5, "b": []}, 1: {"a": [100] * 5}, 2: {"a": [20] * 5}}
    (times,) = model_report(calls).models
    assert [rank.median_us for rank in times.ranks] == [None, 100, 20]
    assert times.slowest_rank is None


@pytest.mark.parametrize(
    ("by_rank", "expected"),
    [
        ([[110] * 3, [10] * 3], [0]),
        ([[130] * 3, [100] * 3], [0, 1]),
        ([[130] * 5, [100] * 5], [0]),
        ([[102] * 5, [100] * 5], [0, 1]),
        ([[110] * 2, [10] * 2], [0, 1]),
        ([[101] * 5, [10] * 5, [100] * 5, [10] * 5], [0, 2]),
        ([[130, 260, 130, 390, 130], [100, 200, 100, 300, 100]], [0]),  # slow spells hit both
        ([[130] * 11 + [90], [100] * 12], [0]),  # more processes outvote an odd one
    ],
)
def test_the_slowest_rank_clearly_leads_every_other(by_rank, expected):
    stored = model_report({rank: {"a": times} for rank, times in enumerate(by_rank)})
    assert contenders(timed_models(stored)[0]) == expected
    assert stored.models[0].slowest_rank == (None if expected[1:] else expected[0])


@pytest.mark.parametrize("processes", [3, 5, 9])
def test_equal_ranks_are_rarely_told_apart(processes):
    (model,) = timed_models(model_report({0: {"a": [1]}, 1: {"a": [1]}}))
    named = 0
    for run in np.random.default_rng(0).lognormal(4, 0.25, (400, 2, processes, 1)).tolist():
        ranks = {
            rank: [replace(call, case=replace(call.case, samples_us=run[rank]))]
            for rank, (call,) in model.ranks.items()
        }
        named += len(contenders(replace(model, ranks=ranks))) == 1
    assert named <= 400 / 16
