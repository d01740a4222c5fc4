"""Where the answer stands, and what is said while one waits."""

import re
import shlex
import subprocess
from types import SimpleNamespace

import click
import pytest

from embbench.cli import progress
from embbench.cli.main import cli as group
from embbench.render.plots.plotting import labels
from tests.support.fake_client import scripted
from tests.support.helpers import TINY
from tests.support.processes import EMBBENCH

COMMANDS = group.list_commands(None)
THIRTY = (
    *TINY,
    "--sweep",
    f"seed={','.join(map(str, range(30)))}",
    "--backend=torch",
    "--phase=step",
)


@pytest.fixture(autouse=True)
def noisy_kernels(monkeypatch):
    def time_us(call):
        slowness = 20 if call.backend == "fbgemm" else 1 + call.workload.seed
        return slowness * (100 + call.process * (10 + call.workload.seed))

    scripted(monkeypatch, time_us)


def test_a_terminal_ends_with_the_results_and_a_page_starts_with_them(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("run", "criteo-kaggle", "--max-rows=100", "-o", "r.json").out.splitlines()
    screen = "\n".join(lines[-22:])
    assert "Results for" in screen and screen.count("fbgemm*") == 3
    assert lines[-1] == "Fastest: torch in forward, backward and step."
    page = cli("show", "r.json", "--format=markdown").out
    assert page.index("Fastest") < page.index("Results for") < page.index("Batch size by")


def test_the_command_for_fbgemms_fixed_batch_time_runs(cli):
    out = cli("run", *TINY, "-o", "my report.json").out
    command = shlex.split(out.partition("fixed-batch time: embbench")[2].splitlines()[0])
    again = cli(*command)
    assert "padded" in again.out and "fbgemm*" not in again.out


def test_a_suite_is_one_table_and_says_each_thing_once(cli):
    out = cli("run", *THIRTY, "-o", "r.json").out
    assert len(out.splitlines()) < 90 and out.count("Results for") == 1
    assert (
        out.count("noisy") == 1
        and "30 cases (custom[seed=29]/torch/step and others), in the worst of them" in out
    )
    assert f"{30 * 178 / 120:.2f}x" in out  # the last seed over the first
    details = cli("show", "r.json", "--details").out
    assert details.count("noisy") == details.count("Per feature") == 30
    assert cli("compare", "r.json", "r.json").out.count("noisy") == 1


def test_a_workloads_notes_reach_its_replay_and_its_comparison(cli):
    cli("run", "small", "--ranks=2", "--backend=torch", "-o", "r.json")
    assert "replaced by a draw" in cli("compare", "r.json", "r.json").out
    assert "replaced by a draw" in cli("params", "r.json").err


def test_a_log_is_never_silent_for_long(monkeypatch, capsys):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    printed = progress.PrintedProgress()
    printed.advance("round 1 of 2", "a", 0)
    clock.now = 10
    printed.advance("round 1 of 2", "b", 0.1)
    printed.tick()
    clock.now = 25
    printed.tick()
    printed.advance("round 2 of 2", "a", 0.5)
    printed.end_stage()
    assert capsys.readouterr().err.splitlines() == [
        "Measuring, round 1 of 2",
        "Measuring, round 1 of 2: b, 25 s so far",
        "Measuring, round 2 of 2, about 25 s left",
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses_and_no_blank_entry(name):
    command = group.get_command(None, name)
    flags = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    assert [flag.name for flag in flags if not flag.help] == []
    shown = command.get_help(click.Context(command, info_name=name))
    assert not re.findall(r"(?m)^  [A-Z\[\].]* *$", shown)
    examples = command.epilog.splitlines()[2:]
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example.partition(" > ")[0])[2:])


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("list >&-", 0),
        ("--help >/dev/full", 2),
        ("--help | true", 0),
        ("show no.json 2>/dev/full", 2),
        ("show no.json 2>&-", 2),
    ],
)
def test_a_closed_or_full_stream_is_no_verdict(line, code):
    shell = ["bash", "-o", "pipefail", "-c", f"{shlex.join(EMBBENCH)} {line}"]
    done = subprocess.run(shell, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr


def test_params_holds_the_limit_on_indices(cli):
    assert cli("params", "--batch-sizes=100000", "--bag-size=100000").is_refusal("4,294,967,296")


def test_long_labels_stay_distinct():
    names = [
        f"{'a_long_name_' * 3}[dim={dim},pooling=sum,seed=1]/my_package.kernels:Fused/step"
        for dim in (32, 64)
    ]
    narrow, wide = labels(names)
    assert "32" in narrow and "64" in wide and len(wide) < len(names[1])
