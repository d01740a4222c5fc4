from dataclasses import replace

import pytest
import torch

from embbench.analysis.caveats import unequal_work
from embbench.backends.registry import target_of
from embbench.notes import Note
from embbench.render.views.report import report_view
from embbench.render.views.results_table import kernel_parts
from embbench.worker.loading import load_backend
from embbench.worker.phases import PHASES
from tests.support.helpers import tiny
from tests.support.reports import case, report

UNCHECKED = {"FBGEMM_TBE_BOUNDS_CHECK_MODE": "3"}


@pytest.mark.parametrize(
    ("backends", "fields", "switches", "device", "phase", "words"),
    [
        ("fbgemm torch", {}, {}, "cuda:0", "step", ["bounds", "sums to fp16", "stochastic"]),
        ("fbgemm torch", {}, {}, "cuda:0", "backward", ["stochastic"]),
        ("fbgemm torch", {}, {}, "cpu", "backward", []),
        ("fbgemm torch", {"stochastic_rounding": False}, {}, "cuda:0", "backward", []),
        ("fbgemm torch", {}, UNCHECKED, "cuda:0", "forward", ["sums"]),
        ("fbgemm torch", {"weights_dtype": "fp32"}, {}, "cuda:0", "step", ["bounds"]),
        ("triton torch", {"output_dtype": "fp16"}, {}, "cuda:0", "step", []),
        ("triton torch", {"pooling": "none"}, {}, "cuda:0", "step", []),
        ("fbgemm fbgemm-nbit", {}, {}, "cpu", "forward", []),
        ("fbgemm fbgemm-nbit", {}, UNCHECKED, "cpu", "forward", ["fbgemm-nbit checks"]),
        ("torch torch", {}, {}, "cpu", "step", []),
    ],
)
def test_only_the_differences_that_apply(
    monkeypatch, backends, fields, switches, device, phase, words
):
    spec = {"weights_dtype": "fp16", "output_dtype": "fp32", "pooling": "sum"} | fields
    for name, value in switches.items():
        monkeypatch.setenv(name, value)
    cases = []
    for name in backends.split():
        backend, declared = load_backend(target_of(name)), {}
        for timed_pass in PHASES[phase].timed:
            declared |= backend.extra_work(
                replace(tiny(), **spec), torch.device(device), timed_pass
            )
        extra_work = [Note(kind, f"{name} {text}") for kind, text in declared.items()]
        cases.append(case([1], name, phase, extra_work=extra_work))
    text = "".join(note.text for note in unequal_work([cases], "It"))
    assert text.count(";") + bool(text) == len(words)
    assert all(word in text for word in words)


def notes(*cases, **environment):
    (table,) = report_view(report(*cases, **environment)).results
    return sum("unequal work" in note for note in table.notes)


def test_one_note_and_only_where_two_times_are_compared():
    both = [
        case([10], name, phase) for name in ("fbgemm", "torch") for phase in ("forward", "step")
    ]
    assert notes(*both) == 1
    assert notes(*both[:2]) == 0
    assert notes(case([10], "fbgemm"), case([], "torch", status="unsupported", reason="no")) == 0


def test_the_title_shows_weight_gradients():
    assert kernel_parts({"weighted": True, "weight_gradients": True})[-1] == "weight_gradients=True"
