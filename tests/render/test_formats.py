import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest
import rich.text

from embbench.render.blocks import shaded
from embbench.render.formats import terminal
from embbench.report.records import RankTimes
from tests.support.helpers import plan_sharding, tiny
from tests.support.reports import case, report, saved

HOSTILE = "=[bold]a|b:smile:<b>@x *y*"


@pytest.fixture
def stored(tmp_path):
    cases = [
        case([1000, 1100, 1200], "fbgemm"),
        case([10, 11, 12]),
        case([], "x", status="unsupported", reason="no"),
    ]
    return saved(tmp_path / "r.json", report(*cases))


def test_golden_table(cli, stored):
    assert cli("show", "r.json").out == Path(__file__).with_name("report.txt").read_text("utf-8")


def test_nothing_is_cut_in_a_log_or_a_narrow_terminal(cli, tmp_path, monkeypatch):
    path = saved(tmp_path / "r.json", report(case([1234.5, 1300], "Z" * 150)))
    table = cli("show", path).out.rpartition("─")[2].partition("Results are")[0]
    assert "  forward  1.27 ms  1.23 ms - 1.30 ms" in table and table.count("Z") == 150
    monkeypatch.setenv("COLUMNS", "40")
    narrow = cli("show", saved(path, report(case([1234.5, 1300])))).out
    assert "1.23 ms - 1.30 ms" in narrow and "…" not in narrow


@pytest.mark.parametrize(
    ("variables", "has_codes"),
    [([], False), (["FORCE_COLOR"], True), (["FORCE_COLOR", "NO_COLOR"], False)],
)
def test_colour_switches(cli, stored, monkeypatch, variables, has_codes):
    for name in variables:
        monkeypatch.setenv(name, "1")
    shown = cli("show", stored).out
    assert ("\x1b[" in shown) == has_codes
    assert "GB/s" in shown


@pytest.mark.parametrize(("ranks", "is_cut"), [(8, False), (9, True)])
def test_a_cut_list_of_rank_times_says_so(cli, tmp_path, ranks, is_cut):
    sharding = plan_sharding(tiny(batch_sizes=[[1] * ranks]), "round-robin")
    timed = case([50], ranks=[[RankTimes(1 + rank, 5, 5) for rank in range(ranks)]])
    shown = cli("show", saved(tmp_path / "r.json", replace(report(timed), sharding=sharding))).out
    assert ("(the top 8 of 9)" in shown) == is_cut


def test_names_stay_text(cli, tmp_path):
    failed = case([], "x", workload=HOSTILE, status="failed", reason="\x1b[2J\n::error::x")
    path = saved(tmp_path / "r.json", report(case([5, 6], workload=HOSTILE), failed))
    table = cli("show", path).out
    assert f"Results for {HOSTILE}" in table and r"\x1b[2J\n::error::x" in table
    assert (
        r"=\[bold\]a\|b:smile:&lt;b&gt;@<!-- -->x \*y\*"
        in cli("show", path, "--format", "markdown").out
    )
    first, _ = csv.DictReader(io.StringIO(cli("show", path, "--format", "csv").out))
    assert (first["workload"], first["median_us"], first["processes"]) == (
        "'" + HOSTILE,
        "5.5",
        "2",
    )


def test_a_large_matrix_is_summarised(cli):
    shown = cli("params", "--features", 200, "--ranks", 64, "--batch-size", 2, "--bag-size", 1).out
    assert "200 features x 64 ranks" in shown and len(shown.splitlines()) < 120


def luminance(colour):
    """As WCAG defines it."""
    channels = [value / 255 for value in colour.get_truecolor()]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_every_heat_is_easy_to_read_whatever_the_terminals_theme(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    printed = terminal.to_text([shaded(count, 4) for count in range(1, 5)], io.StringIO())
    styles = [span.style for span in rich.text.Text.from_ansi(printed).spans]
    backgrounds = [luminance(style.bgcolor) for style in styles]
    assert len(set(backgrounds)) == 4 and backgrounds == sorted(backgrounds)
    for style in styles:
        assert min(style.color.number, style.bgcolor.number) >= 16  # a theme sets the first 16
        darker, lighter = sorted(map(luminance, (style.color, style.bgcolor)))
        assert (lighter + 0.05) / (darker + 0.05) >= 6
