import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from embbench.backends.fbgemm.nbit import FbgemmNbit
from embbench.backends.fbgemm.training import FbgemmTraining
from embbench.backends.protocol import to_device
from embbench.backends.tables import Tables
from embbench.notes.inputs import substitute_needed
from embbench.workload.batches import draw_batches
from tests.support.helpers import load_workloads, tiny, verified

CPU = torch.device("cpu")
FIXED = tiny(batch_sizes=[6, 6], layout="padded", dim=[16, 8], pooling="mean", optimizer="adagrad")
VBE = tiny(batch_sizes=[[5, 4], [1, 1]], weights_dtype="fp16", output_dtype="fp16", weighted=True)
NBIT = tiny(batch_sizes=[4, 4], layout="padded", weights_dtype="int8", index_dtype="int32", dim=60)
RECORDED = ("features", "ranks", "dim", "bag_size", "pooling", "weighted", "layout")
RECORDED += ("weights_dtype", "output_dtype", "index_dtype", "optimizer")


def profile(path, *workloads, record_shapes=True):
    calls = []
    for workload in workloads:
        kind = FbgemmNbit if workload is NBIT else FbgemmTraining
        backend = kind(workload, Tables(workload, CPU), CPU)
        calls += [(backend, to_device(workload, one, CPU)) for one in draw_batches(workload)]
    with torch.profiler.profile(record_shapes=record_shapes) as profiler:
        for backend, batch in calls:
            if (output := backend.forward(batch)).requires_grad:
                output.sum().backward()
    profiler.export_chrome_trace(path)
    return path


@pytest.mark.parametrize("name", ["p.json", "p.pt.trace.json.gz"])
def test_each_distinct_lookup_is_a_workload(cli, name):
    longer = replace(FIXED, bag_size=(30.0, 30.0))
    found = load_workloads([profile(name, FIXED, longer, VBE, NBIT)], {})
    for real, read in zip((FIXED, longer, VBE, NBIT), found, strict=True):
        assert [getattr(read, one) for one in RECORDED] == [getattr(real, one) for one in RECORDED]
        assert list(map(sum, read.batch_sizes)) == list(map(sum, real.batch_sizes))
        assert read.rows == pytest.approx(real.rows, rel=0.05)
        assert "--rows" in read.notes[0].text and "--zipf" in read.notes[0].text
        assert verified((read.backends or ["fbgemm"])[0], read, ["forward"]).samples_us


def test_a_flag_supplies_what_the_trace_lacked(cli):
    (read,) = load_workloads([profile("p.json", VBE)], {"rows": "7,9", "zipf": "1.1"})
    assert (read.rows, read.zipf) == ((7, 9), (1.1, 1.1))
    assert "--rows" not in read.notes[0].text and "--batch-sizes" in read.notes[0].text


def test_without_recorded_values_the_dims_come_from_backward(cli):
    trace = json.loads(Path(profile("p.json", FIXED)).read_text())
    for event in trace["traceEvents"]:
        event.get("args", {}).pop("Concrete Inputs", None)
    Path("old.json").write_text(json.dumps(trace), encoding="utf-16")
    (read,) = load_workloads(["old.json"], {})
    assert (
        read.dim == (12, 12) and "--pooling" in read.notes[0].text and "--dim" in read.notes[0].text
    )


def test_files_that_are_not_read_are_named_for_what_they_are(cli):
    assert cli("params", profile("bare.json", FIXED, record_shapes=False)).is_refusal(
        "record_shapes"
    )
    assert cli("params", profile("none.json")).is_refusal("no FBGEMM lookup")
    Path("cut.json.gz").write_bytes(gzip.compress(Path("bare.json").read_bytes()[:5000]))
    assert cli("params", "cut.json.gz").is_refusal("cut off")

    observer = torch.profiler.ExecutionTraceObserver().register_callback("et.json")
    observer.start()
    torch.ones(1).sum()
    observer.stop()
    observer.unregister_callback()
    assert cli("params", "et.json").is_refusal("execution trace")


@pytest.mark.parametrize("name", ["t.pt.gz", "t.pt", "c.npz", "p.json.gz", "s.csv", "r.json"])
def test_a_git_lfs_pointer_is_named(cli, name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n")
    assert cli("params", name).is_refusal(name, "git-lfs")


def test_an_optimizer_that_embbench_lacks_is_not_timed_as_another(cli):
    text = Path(profile("p.json", FIXED)).read_text()
    Path("p.json").write_text(text.replace("lookup_adagrad", "lookup_lamb"))
    (read,) = load_workloads(["p.json"], {})
    assert not substitute_needed(read.notes, ["forward"])
    assert "lamb" in substitute_needed(read.notes, ["backward"])
    (asked,) = load_workloads(["p.json"], {"optimizer": "sgd"})
    assert not substitute_needed(asked.notes, ["backward"])
