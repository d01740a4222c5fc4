import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from embbench.atomic import replacing
from embbench.commands.explain.command import save_profiler_trace
from embbench.errors import UserError
from embbench.report.reading import read_report, report_schema
from embbench.report.writing import ReportFile, to_json
from tests.support.helpers import TINY
from tests.support.reports import case, report, saved

REPORT = report(case([10, 11], workload="größe 😀"))
TEXT = to_json(REPORT, indent=None)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_report_reads_back_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "r.json").write_text(TEXT, encoding, newline="\r\n")
    assert read_report(tmp_path / "r.json") == REPORT


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "truncated"),
        (TEXT[:-40], "truncated"),
        ("[1, 2]", "not an embbench report"),
        ("<html>", "not an embbench report"),
        (TEXT.replace('"version": 1', '"version": 2'), "version 2 is newer"),
        (TEXT.replace("[10.0,", "[NaN,"), "damaged"),
        (TEXT.replace("[10.0,", "[null,"), "samples_us"),
        (TEXT.replace("[10.0,", "[-1,"), "not positive"),
        (TEXT.replace("[10.0,", "[1e308,"), "as large as"),
        (TEXT.replace('"features": 2', '"features": 3'), "lacks a feature"),
        (TEXT.replace("[10.0, 10.0, 10.0]", "[]"), "lacks samples"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_cause(cli, tmp_path, text, words):
    (tmp_path / "bad.json").write_text(text)
    assert cli("show", "bad.json").is_refusal("bad.json", words)


def test_printed_json_is_strict_and_ascii():
    printed = to_json(REPORT)
    assert printed.isascii()
    assert json.loads(printed) == json.loads(TEXT)
    with pytest.raises(ValueError, match="not JSON compliant"):
        to_json({"median_us": float("nan")})


def test_a_report_has_one_writer_at_a_time(tmp_path):
    path = tmp_path / "r.json"
    with closing(ReportFile(path)), pytest.raises(UserError, match="another run"):
        ReportFile(path)
    with closing(ReportFile(path)) as file:
        file.save(REPORT)
    assert read_report(path) == REPORT


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "r.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "r.json") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_published_schema_is_current():
    published = Path(__file__).parents[2] / "docs" / "report.schema.json"
    current = json.loads(json.dumps(report_schema()))  # a tuple's default becomes a list
    assert json.loads(published.read_text()) == current, "see docs/contributing.md to regenerate it"


def test_other_files_of_embbenchs_in_a_folder_are_passed_over(cli, tmp_path):
    assert cli("params", *TINY, "--plan=balanced", "-o", "runs/plan.json").code == 0
    save_profiler_trace(tmp_path / "runs/trace.json", {"case": [{"pid": 1, "ts": 0}]})
    assert cli("history", "runs").is_refusal("holds no .json reports")
    assert cli("params", *TINY, "-o", "runs/params.json").code == 0
    assert cli("compare", "runs", "runs/params.json").code == 0

    saved(tmp_path / "runs/r.json", report(case([100, 101, 102])))
    for command in (("history", "runs"), ("compare", "runs", "runs")):
        result = cli(*command, "--format=json")
        assert result.code == 0, result.err
        (tmp_path / f"runs/{command[0]}.json").write_text(result.out)
    assert cli("history", "runs").code == 0
    (tmp_path / "runs/foreign.json").write_text('{"format": "another tool"}')
    assert cli("history", "runs").is_refusal("foreign.json", "not an embbench report")


def test_damage_that_no_check_foresees_exits_with_2(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/params-v1-log.json").read_text())
    stored["busiest_rank"] = 99
    (tmp_path / "p.json").write_text(json.dumps(stored))
    done = subprocess.run(
        [sys.executable, "-m", "embbench", "show", tmp_path / "p.json"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "damaged" in done.stderr
