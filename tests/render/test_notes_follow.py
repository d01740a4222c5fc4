"""A note reaches every format that has its number."""

from pathlib import Path

import pytest

from tests.support.fake_client import scripted

WORKLOAD = ("w.json", "--ranks=3")  # which draws the sizes anew, with a note
NOTE = "replaced by a draw"


@pytest.fixture
def stored(cli, monkeypatch):
    scripted(monkeypatch, lambda call: 100 + call.process)
    Path("w.json").write_text('{"batch_sizes": [[4, 2], [1, 3]], "rows": 10, "dim": 4}')
    cli("run", *WORKLOAD, "--phase=forward", "-o", "runs/r.json")
    cli("params", *WORKLOAD, "-o", "p.json")


@pytest.mark.parametrize("output_format", ["table", "markdown", "csv", "json"])
def test_a_note_on_the_workload(cli, stored, output_format):
    commands = [
        ("show", "runs/r.json"),
        ("compare", "runs", "runs"),
        ("history", "runs"),
        ("compare", "p.json", "p.json"),
        ("params", *WORKLOAD, "--plan=balanced"),
    ]
    if output_format != "table":  # where params say their notes on stderr
        commands.append(("show", "p.json"))
    for command in commands:
        assert NOTE in cli(*command, "--format", output_format).out, command


@pytest.mark.needs_fbgemm
def test_trackers(cli, stored):
    assert NOTE in cli("show", "runs/r.json", "--format=github-benchmark").json[0]["extra"]
    bencher = cli("show", "runs/r.json", "--format=bencher")
    assert NOTE in bencher.err and "metadata" in bencher.err and len(bencher.json) == 2


@pytest.mark.needs_fbgemm
def test_unequal_work_in_a_spreadsheet(cli, stored):
    assert "checks" in cli("show", "runs/r.json", "--format=csv").out
    sides = ("backend:fbgemm", "backend:torch")
    assert "unequal work" in cli("ab", *sides, "w.json", "--phase=forward", "--format=csv").out
