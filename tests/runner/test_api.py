import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files

import numpy as np
import psutil
import pytest

import embbench
from embbench.worker import machine
from tests.support.fake_client import scripted, serve_in_process
from tests.support.faulty import SlightlyOff
from tests.support.reports import case, report, saved

TINY = {"batch_sizes": [[2, 1], [1, 3]], "rows": 50, "dim": 8}


@pytest.mark.cold_start
def test_run_from_a_thread_leaves_nothing_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    handlers = [signal.getsignal(name) for name in (signal.SIGINT, signal.SIGTERM)]
    children = psutil.Process().children(recursive=True)
    keywords = {"backend": ["torch", SlightlyOff], "processes": 1, "time": 0.001, "device": "cpu"}
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(embbench.run, **TINY, **keywords).result()
    assert [one.status for one in result.cases] == ["ok"] * 3 + ["failed"] * 3
    assert [one.phase for one in result.cases[:3]] == ["forward", "backward", "step"]
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])
    assert psutil.Process().children(recursive=True) == children
    assert [signal.getsignal(name) for name in (signal.SIGINT, signal.SIGTERM)] == handlers
    result.save("kept/a.json")
    assert embbench.load_report("kept/a.json") == result


def test_a_frame_has_a_row_for_each_case_with_its_workloads_fields(monkeypatch):
    scripted(monkeypatch, lambda call: call.workload.dim[0])
    shape = {"batch_sizes": [[2, 1], [1, 3]], "rows": [50, 60]}
    result = embbench.run(**shape, sweep=["dim=8,16"], backend="torch", phase=["step"])
    frame = result.to_frame()
    assert frame.groupby("dim").median_us.sum().to_dict() == {8: 8, 16: 16}
    assert (set(frame.rows), set(frame.ranks), set(frame.pooling)) == ({(50, 60)}, {2}, {"sum"})


@pytest.mark.needs_fbgemm
def test_ab_and_compare_agree_with_the_command(cli, monkeypatch, tmp_path):
    scripted(monkeypatch, lambda call: (100 if call.backend == "torch" else 50) + call.process / 9)
    found = embbench.ab("backend:fbgemm", "backend:torch", "small", output=tmp_path / "out")
    assert (list(found.to_frame().verdict), found.passed) == (["slower"] * 3, False)
    again = embbench.compare(tmp_path / "out" / "base.json", found.reports[1])
    assert again.cases == found.cases
    assert embbench.compare(*found.reports, tolerance=[200], case="*/step").passed
    found.save("verdicts.json")
    printed = cli("compare", "out/base.json", "out/head.json", "--format=json").json
    assert json.loads((tmp_path / "verdicts.json").read_text())["cases"] == printed["cases"]


def test_describe_is_what_params_prints(cli, tmp_path):
    found = embbench.describe(batch_sizes=[[1, 2], [3, 4]])
    assert (found.batch_size.mean, list(found.to_frame().batch_size_total)) == (2.5, [3, 7])
    for keywords, flags in [
        ({}, []),
        ({"sweep": {"dim": [8, 16]}}, ["--sweep=dim=8,16"]),
        ({"plan": "balanced"}, ["--plan=balanced"]),
    ]:
        embbench.describe("small", **keywords).save(tmp_path / "p.json")
        printed = cli("params", "small", *flags, "--format=json").json
        assert json.loads((tmp_path / "p.json").read_text()) == printed


def test_results_display_as_tables_whose_names_stay_text(tmp_path):
    stored = embbench.load_report(saved(tmp_path / "r.json", report(case([5, 6], "<b>"))))
    for result in (stored, embbench.compare(stored, stored), embbench.describe(name="<b>")):
        page = result._repr_html_()
        assert "<table" in page and "&lt;b&gt;" in page and "<b>" not in page
        assert "<b>" in repr(result)


def test_a_comparison_across_methods_must_be_asked_for():
    old = report(case([100, 101, 102]))
    with pytest.raises(embbench.UserError, match=r"method: 1 -> 2.*--allow-different"):
        embbench.compare(old, replace(old, method=2))
    allowed = embbench.compare(old, replace(old, method=2), allow_different=True)
    assert [note.kind for note in allowed.caveats] == ["several-methods"]
    assert embbench.compare(old, old).warnings == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: embbench.run(proceses=3), "'processes'"),
        (lambda: embbench.run(processes=0), "--processes"),
        (lambda: embbench.run(phase=["sideways"]), "--phase"),
        (lambda: embbench.run("smal"), "'small'"),
        (lambda: embbench.run(backend=type("Mine", (), {"__module__": "__main__"})), "module"),
        (lambda: embbench.ab("main", "HEAD"), "not a side"),
        (lambda: embbench.compare("absent.json", "absent.json"), "absent.json"),
        (lambda: embbench.compare(3, []), "neither a report nor a path"),
        (lambda: embbench.describe(batch_sizes=[[1], [2, 3]]), "ragged"),
        (lambda: embbench.describe().save("/dev/null/p.json"), "cannot write"),
    ],
)
def test_mistakes_raise(call, words):
    with pytest.raises(embbench.UserError, match=words):
        call()


def test_the_package_is_marked_as_typed():
    assert (files("embbench") / "py.typed").is_file()


def test_explain_and_history_take_the_flags_as_keywords(cli, monkeypatch, tmp_path):
    serve_in_process(monkeypatch)
    monkeypatch.setattr(machine, "_MOST_COPY_BYTES", 2**20)
    quick = {"backend": "torch", "phase": "forward", "processes": 1, "time": 0}
    explained = embbench.explain(batch_sizes=[2, 3], rows=9, trace="t.json", output="r/", **quick)
    assert len(explained.explanation.tables) == 2
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    history = embbench.history("r", case="custom/*")
    assert list(history.to_frame().id) == ["custom/torch/forward"]
    with pytest.raises(embbench.UserError, match="'strict' is not a keyword"):
        embbench.history("r", strict=True)


def test_dist_takes_the_flags_as_keywords(tmp_path, capfd):
    shape = {"batch_sizes": [[2, 1], [1, 3]], "rows": [9, 11], "weighted": True}
    quick = {"backend": "torch", "phase": "forward", "processes": 1, "time": 0}
    result = embbench.dist(
        nproc=2, plan="round-robin", output=tmp_path / "r.json", **shape, **quick
    )
    assert embbench.load_report(tmp_path / "r.json") == result and capfd.readouterr() == ("", "")
    assert (result.sharding.owners, result.cases[0].status) == ([0, 1], "ok")
    assert result.workloads["custom"].spec.items() >= shape.items()
    steps = np.ones((5, 3, 4), int)
    with pytest.raises(embbench.UserError, match=r"^the matrix has 4 ranks"):  # read as steps
        embbench.dist(nproc=3, batch_sizes=steps, rows=9)


INTERRUPTS_ITS_CALLER = """
import os, signal, time
import psutil
import embbench

def pooled(weight, indices, offsets):
    if os.environ["RANK"] == "0" and not os.path.exists("sent"):
        open("sent", "w").close()
        os.kill(int(os.environ["CALLER"]), signal.SIGINT)
    time.sleep(600)

if __name__ == "__main__":
    os.environ["CALLER"] = str(os.getpid())
    try:
        embbench.dist(nproc=2, batch_sizes=[[4, 2]], rows=9, backend=[pooled])
    except KeyboardInterrupt:
        left = [name for name in os.listdir() if name.startswith("embbench-scratch")]
        print(psutil.Process().children(recursive=True), left)
"""


def test_an_interrupted_dist_returns_once_its_ranks_have_cleaned_up(tmp_path):
    (tmp_path / "script.py").write_text(INTERRUPTS_ITS_CALLER)
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout == "[] []\n", done.stderr
