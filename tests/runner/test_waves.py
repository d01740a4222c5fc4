"""Processes are set up side by side, and sample alone."""

import pytest

from embbench.runner import memory, planning
from tests.support.fake_client import Answer, InProcessWorker, scripted

SIZES = ("--batch-sizes=3,4", "--rows=10", "--phase=forward", "--processes=5", "--format=json")


@pytest.fixture
def events(monkeypatch):
    """What is sent to each worker, and when the runner has seen a worker finish all of that."""
    events, send = [], InProcessWorker.send

    class Watched(Answer):
        def result(self):
            events.append(("idle", self.worker))
            return super().result()

    def watched_send(worker, method, *args, **kwargs):
        events.append((method.__name__, worker))
        answer = Watched(**vars(send(worker, method, *args, **kwargs)))
        answer.worker = worker
        return answer

    monkeypatch.setattr(InProcessWorker, "send", watched_send)
    monkeypatch.setattr(planning.host, "cores", lambda: 3.0)
    return events


def most_at_once(events):
    busy, most, sampling = set(), 0, None
    for name, worker in events:
        if name == "idle":
            busy.discard(worker)
            sampling = None if sampling is worker else sampling
            continue
        busy.add(worker)
        sampling = worker if name == "sample" else sampling
        assert sampling is None or busy == {sampling}
        most = max(most, len(busy))
    return most


@pytest.mark.parametrize(
    ("flags", "at_once"),
    [
        (["--backend=torch"], 3),
        (["--backend=torch", "--threads=2"], 1),
        (["--backend=mine:Kernel"], 1),
    ],
)
def test_nothing_else_runs_while_a_process_samples(cli, monkeypatch, events, flags, at_once):
    scripted(monkeypatch, lambda call: 100 + call.process)
    (case,) = cli("run", *SIZES, *flags).json["cases"]
    assert [samples[0] for samples in case["samples_us"]] == [100, 101, 102, 103, 104]
    assert most_at_once(events) == at_once


def test_processes_run_alone_where_memory_is_short(cli, monkeypatch, events):
    scripted(monkeypatch, lambda call: 100)
    monkeypatch.setattr(memory.host, "available_memory", lambda: 10**9)
    assert cli("run", *SIZES, "--backend=torch").code == 0
    assert most_at_once(events) == 1


def test_a_failure_in_a_wave_costs_only_its_own_case(cli, monkeypatch, events):
    def time_us(call):
        if call.phase == "forward":
            raise ValueError(f"wrong in process {call.process}")
        return 100

    scripted(monkeypatch, time_us)
    forward, step = cli("run", *SIZES, "--backend=torch", "--phase=step").json["cases"]
    assert "wrong in process 0" in forward["reason"]
    assert len(step["samples_us"]) == 5
