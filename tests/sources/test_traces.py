import gzip
import os
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fbgemm_gpu.tbe.utils import TBERequest
from hypothesis import given
from hypothesis import strategies as st

from embbench import UserError, unpack_batches
from embbench.workload.batches import inputs_sha256
from embbench.workload.inputs import timed_batches
from tests.support.helpers import QUICK, load_workloads, tiny

INDICES, OFFSETS = torch.tensor([5, 1, 9, 2, 2]), torch.tensor([0, 2, 2, 3, 5])
WEIGHTS, LENGTHS, MATRIX = torch.ones(5), OFFSETS.diff(), [[1, 2], [0, 1]]


def jagged(matrix):
    answers = {
        "keys": ["a", "b"],
        "values": INDICES,
        "lengths": LENGTHS,
        "stride_per_key_per_rank": matrix,
    }
    return SimpleNamespace(
        **{name: (lambda answer=answer: answer) for name, answer in answers.items()}
    )


@pytest.mark.parametrize(
    ("source", "weighted", "matrix"),
    [
        ((INDICES, OFFSETS), False, None),
        ([(INDICES.int(), OFFSETS.int())], False, None),
        ([INDICES.tolist(), list(OFFSETS)], False, None),
        ((INDICES, OFFSETS, WEIGHTS.bfloat16().requires_grad_()), True, None),
        ((INDICES, OFFSETS, None, [[torch.tensor(3)], [torch.tensor(1)]]), False, [[3], [1]]),
        ((INDICES, OFFSETS, WEIGHTS, torch.tensor(MATRIX)), True, MATRIX),
        ((INDICES, OFFSETS, MATRIX), False, MATRIX),
        ((INDICES, OFFSETS, LENGTHS), False, None),
        ((INDICES, OFFSETS, LENGTHS.view(2, 2)), False, [[2], [2]]),
        (
            {
                "values": INDICES.numpy(),
                "lengths": LENGTHS,
                "batch_size_per_feature_per_rank": MATRIX,
            },
            False,
            MATRIX,
        ),
        ([TBERequest(INDICES, OFFSETS, WEIGHTS, MATRIX)], True, MATRIX),
        (jagged(MATRIX), False, MATRIX),
        (jagged([]), False, [[2], [2]]),
    ],
)
def test_every_shape_unpacks(source, weighted, matrix):
    (batch,) = unpack_batches(source)
    found = batch.batch_size_per_feature_per_rank
    assert (batch.indices.tolist(), batch.offsets.tolist()) == (INDICES.tolist(), OFFSETS.tolist())
    assert (batch.per_sample_weights is not None, None if found is None else found.tolist()) == (
        weighted,
        matrix,
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((INDICES, torch.tensor([0, 3, 2, 5])), "fall from 3 to 2"),
        ((INDICES, OFFSETS[:-1]), "end at 3, but there are 5"),
        ((-INDICES, OFFSETS), "-9, which is out of range"),
        ((INDICES.float(), OFFSETS), "integers"),
        ((INDICES, OFFSETS, None, [[3], [4]]), "adds up to 7 bags, but the offsets hold 4"),
        ((INDICES, OFFSETS, WEIGHTS[:2]), "2 weights for 5"),
        ((INDICES, OFFSETS, LENGTHS + 1), "lengths"),
        ([(INDICES, OFFSETS), "text"], "batch 1"),
        ((torch.zeros(1, dtype=torch.long).expand(2**33), OFFSETS), "limit"),
        ([], "not a batch"),
    ],
)
def test_bad_batches(source, message):
    with pytest.raises(UserError, match=message):
        unpack_batches(source)


@given(st.integers(0, 99), st.sampled_from([".pt", ".pt.gz", ".npz"]), st.booleans())
def test_files_replay_exactly(tmp_path, seed, suffix, weighted):
    real = tiny(
        features=3, ranks=2, batch_size=3, batch_std=2, redraw=True, seed=seed, weighted=weighted
    )
    batches, path = timed_batches(real), tmp_path / f"trace-{seed}-{weighted}{suffix}"
    if suffix == ".npz":
        arrays = {
            f"{n}/{key}": getattr(one, key)
            for n, one in enumerate(batches)
            for key in vars(one)
            if key != "weights" or weighted
        }
        np.savez_compressed(path, **arrays)
    else:
        tensors = [
            [a if a is None else torch.from_numpy(a) for a in (b.indices, b.offsets, b.weights)]
            for b in batches
        ]
        with (gzip.open if suffix == ".pt.gz" else open)(path, "wb") as file:
            torch.save(
                [TBERequest(*t, b.matrix.tolist()) for t, b in zip(tensors, batches, strict=True)],
                file,
            )
    (workload,) = load_workloads([str(path)], {"rows": "50", "dim": "8"})
    assert inputs_sha256(workload, timed_batches(workload)) == inputs_sha256(real, batches)


def test_features_are_picked_and_the_report_replays(cli, tmp_path):
    torch.save((INDICES.int(), OFFSETS, LENGTHS), tmp_path / "t.pt")
    flags = (*QUICK, "--backend=fbgemm", "--format=json")
    assert cli("run", "t.pt", *flags).is_refusal("int32", "--index-dtype int64")
    result = cli(
        "run",
        tmp_path / "t.pt",
        "--index-dtype=int64",
        "--features=4",
        "--select-features=2-3,0",
        "--ranks=2",
        *flags,
        "-o",
        "r.json",
    )
    record = result.json["workloads"]["t"]
    assert (result.code, record["spec"]["trace"], record["spec"]["rows"]) == (0, "t.pt", [10, 3, 6])
    assert [feature["name"] for feature in record["params"]["per_feature"]] == ["f2", "f3", "f0"]
    assert record["spec"]["batch_sizes"] == [[1, 0]] * 3
    assert "no-rows" in [note["kind"] for note in record["caveats"]]
    assert (
        cli("run", "r.json", *flags).json["workloads"]["t"]["inputs_sha256"]
        == record["inputs_sha256"]
    )
    assert cli("params", "t.pt", "--rows=9").is_refusal("index 9 is out of range", "9 rows")
    assert cli("params", "t.pt", "--batch-sizes=2,3").is_refusal("5 bags", "hold 4")
    assert (
        cli("params", "t.pt", "--batch-sizes=1,3", "--select-features=1", "--format=json").json[
            "indices"
        ]
        == 3
    )
    assert cli("explain", "--trace", "t.pt").is_refusal("--trace: t.pt is there already")
    assert cli("params", "t.pt", "--zipf=2").is_refusal("--zipf", "replayed exactly")
    assert (
        cli("params", "t.pt", "--max-rows=4", "--format=json").json["per_feature"][0]["unique_rows"]
        == 2
    )
    torch.save((INDICES + 1, OFFSETS), tmp_path / "t.pt")
    assert cli("params", "r.json").is_refusal("has changed")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_never_runs(cli, tmp_path):
    torch.save((INDICES, MakesAFolder()), "t.pt")
    np.savez("t.npz", indices=np.array([MakesAFolder()]))
    assert cli("params", "t.pt").is_refusal("t.pt", "mkdir")
    assert cli("params", "t.npz").is_refusal("t.npz", "pickle")
    assert not (tmp_path / "ran").exists()


def test_damaged_and_inflating_files(cli, tmp_path):
    torch.save((INDICES, OFFSETS), "t.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "t.pt").read_bytes()[:200])
    (tmp_path / "cut.pt.gz").write_bytes(gzip.compress((tmp_path / "t.pt").read_bytes())[:200])
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("indices.npy", bytes(260 * 10**6))
    assert cli("params", "cut.pt").is_refusal("cut.pt", "cut off")
    assert cli("params", "cut.pt.gz").is_refusal("cut.pt.gz", "ended")
    assert cli("params", "bomb.npz").is_refusal("500 times")
    assert cli("params", "absent.npz").is_refusal("absent.npz", "No such file")


def test_no_rank_is_the_busiest_by_an_even_split_of_saved_batches(cli):
    torch.save([(torch.arange(n), torch.arange(n + 1)) for n in range(5, 65, 4)], "t.pt")
    described = cli("params", "t.pt", "--ranks=4", "--format=json").json
    assert (described["busiest_rank"], described["worst"]["rank"]) == (None, None)
