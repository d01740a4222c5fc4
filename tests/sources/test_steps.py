import gzip
import json

import numpy as np
import pytest
import torch
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from embbench.errors import UserError
from embbench.sources.load import WorkloadOptions, load_model
from tests.support.helpers import load_workloads

KEY = "batch_size_per_feature_per_rank"
SIZES = np.random.default_rng(0).integers(1, 300, (12, 3, 2))
NAMES = ("user", "rank1", "step_2")
STEPS = list(enumerate(SIZES))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, lines):
    with open(name, "w") as file:
        file.writelines(line + "\n" for line in lines)
    return name


def load(*sources, **flags):
    (workload,) = load_workloads(sources, flags)
    return workload


def check(workload, steps=range(12), first=0):
    assert workload.job.sizes.tolist() == SIZES[list(steps)].tolist()
    assert workload.job.numbers.tolist() == [first + step for step in steps]


def notes(workload):
    return " ".join(note.text for note in workload.notes)


def column(step, rank):
    return SIZES[step, :, rank : rank + 1]


@pytest.mark.parametrize(
    "line",
    [
        "INFO step={n} loss=0.69 {key}={list}\nINFO saved",
        "2026-01-02 03:04:05,678 step {n}/200 12 ms/step 7 {key}: {tensor!r}",
        "I0102 03:04:05.678 99 train.py:17] iter: {n} {key} = {array!r}",
        "step 3 global_step={n} {key}:\n{array}",
        "\x1b[32mStep {n}\x1b[0m \x1b[1m{key}\x1b[0m={floats!r} [00:01<00:02]",
        "{{'{key}': {list}, 'step': {n}}}",
        '{{"step": {n}, "batch_sizes": {list}}}',
        "[rank0]: step={n} {key}={list}\n[rank1]: step={n} {key}={list}",
        "{list}",
    ],
)
def test_a_log_gives_every_step(line):
    lines = [
        line.format(
            n=n + 100,
            key=KEY,
            list=sizes.tolist(),
            array=sizes,
            tensor=torch.tensor(sizes).int(),
            floats=torch.tensor(sizes).float(),
        )
        for n, sizes in STEPS
    ]
    workload = load(write("job.log", lines))
    check(workload, first=100 if "{n}" in line else 0)
    assert not workload.notes


@pytest.mark.parametrize("prefix", ["[rank{}]:", "[default{}]:", "{}: ", "03:04:05 [rank{}]: "])
def test_wrapped_columns_of_ranks_are_interleaved(prefix):
    lines = []
    for n, _ in STEPS:
        printed = [f"step={n} {KEY}={torch.tensor(column(n, rank))}".split("\n") for rank in (0, 1)]
        for pair in zip(*printed, strict=True):
            lines += [prefix.format(rank) + pair[rank] for rank in (1, 0)] + ["[INFO] 3 saved"]
    check(load(write("job.log", lines)))


def jagged_line(step, names, matrix):
    lengths = torch.zeros(int(matrix.sum()), dtype=torch.int64)
    batch = KeyedJaggedTensor(
        list(names), lengths[:0], lengths=lengths, stride_per_key_per_rank=matrix.tolist()
    )
    return f"{step=} {batch.keys()=} {batch.stride_per_key_per_rank()=}"


def test_a_log_for_each_rank_is_one_workload(tmp_path):
    (tmp_path / "logs").mkdir()
    ran = {0: [*range(8), *range(6, 12)], 1: [0, 1, 2, *range(4, 12)]}
    files = [
        write(f"logs/train.rank{rank}.log", [jagged_line(n, NAMES, column(n, rank)) for n in steps])
        for rank, steps in ran.items()
    ]
    for workload in (load(*files), load("logs"), load(batch_sizes="logs")):
        check(workload, ran[1])
        assert workload.feature_names == NAMES
        assert "1 of 12 steps (3)" in notes(workload)
        assert "restart (6, 7)" in notes(workload)
    suite = load_workloads([files[0], "small", files[1]], {})
    assert [workload.name for workload in suite] == ["train", "small"]
    assert len(load_model(WorkloadOptions(tuple(files)))) == 1
    with pytest.raises(UserError, match="one WORKLOAD"):
        load_model(WorkloadOptions((*files, "small")))


def test_the_logs_of_two_jobs_stay_apart():
    files = [
        write(f"{job}.rank{rank}.log", [f"{KEY}={column(n, rank).tolist()}" for n, _ in STEPS])
        for rank in (0, 1)
        for job in ("week0", "week1")
    ]
    workloads = load_workloads(files, {})
    assert [workload.name for workload in workloads] == ["week0", "week1"]
    check(workloads[1])


def test_after_the_exchange_ranks_print_their_own_features():
    lines = [
        f"[rank{rank}]: " + jagged_line(n, NAMES[own], sizes[own])
        for n, sizes in STEPS
        for rank, own in enumerate([slice(0, 2), slice(1, 3)])
    ]
    workload = load(write("job.log", lines))
    check(workload)
    assert workload.feature_names == NAMES


@pytest.mark.parametrize("lost", [2, 3, 12, 18])
def test_a_last_line_that_is_cut_off_is_left_out(tmp_path, lost):
    text = "".join(json.dumps({KEY: sizes.tolist(), "step": n}) + "\n" for n, sizes in STEPS)
    (tmp_path / "job.jsonl.gz").write_bytes(gzip.compress(text[: -lost - 1].encode()))
    workload = load("job.jsonl.gz")
    check(workload, range(11))
    assert "line 12" in notes(workload)


def test_steps_that_begin_anew_in_each_epoch_are_all_kept():
    lines = [f"epoch {n // 4} step {n % 4} {KEY}={sizes.tolist()}" for n, sizes in STEPS]
    workload = load(write("job.log", [f"keys={list(NAMES)}", *lines]))
    check(workload)
    assert workload.feature_names == NAMES


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["K=tensor([[1, 2],", "...,", "[3, 4]])"], "line 2: '...'"),
        (["K=[[1,2],[3,4]]", "K=[[1,2],[3]]"], "line 2: .* is not a matrix"),
        (["K=[[1,2]]", "K=[[1,-2]]"], "line 2: .* is not a matrix"),
        (["K=[[1,2]]", "K=[[1,2.5]]"], "line 2: .* is not a matrix"),
        (["K=[[1,2]]", "K=[[1,nan]]"], "line 2: the matrix breaks off"),
        (["K=[[1],[2]]", "K=[[1,2],[3,4]]"], "line 2 has a 2 x 2 matrix, but line 1"),
        (["K=[]", "K=None"], "line 1: an empty matrix means a fixed batch"),
        (["step=0 K=[[1]]", "K=[[1]]"], "line 2 names no step"),
        (["step=0 K=[[1]]", "step=0 K=[[2]]"], "line 1 and line 2 give step 0 different"),
        (["rank=0 K=[[1,2]]", "rank=1 K=[[3,4]]"], "line 2: another rank"),
        (["rank=0 K=[[1]]", "rank=2 K=[[3]]"], "no sizes for rank 1"),
        (["rank 0/3 K=[[1]]", "rank 1/3 K=[[3]]"], "no sizes for rank 2"),
        (["rank=0 K=[[1]]", "rank=1 K=[[3]]", "rank=0 K=[[1]]"], "print step=N"),
        (["rank=0 K=[[1],", "rank=1 K=[[3],", "[2]]", "[4]]"], "line 3 may belong"),
        (["{", '  "rank": 0,', '  "K": [[1]]', "}"], "line 3: its step or rank is on another"),
        (["keys=['a'] K=[[1],[2]]"], "line 1 has 1 keys, but 2 rows"),
    ],
)
def test_what_is_not_certain_is_refused(lines, message):
    with pytest.raises(UserError, match=message):
        load(write("job.log", [line.replace("K", KEY) for line in lines]))


def test_a_json_list_gives_every_step():
    records = [{"step": n, KEY: sizes.tolist()} for n, sizes in STEPS]
    for listed in (records, SIZES.tolist()):
        check(load(write("job.json", [json.dumps(listed, indent=1)])))


def test_a_rank_in_the_name_does_not_merge_processes():
    def lines(prefix):
        return [
            f"[{prefix}{rank}]: {KEY}={column(n, rank).tolist()}"
            for n, _ in STEPS
            for rank in (0, 1)
        ]

    check(load(write("gpu8.log", lines("rank"))))
    with pytest.raises(UserError, match="lines 1 and 2 are of different processes"):
        load(write("gpu8.log", lines("default")))


def test_saved_arrays_give_every_step(tmp_path):
    tensor = torch.tensor(SIZES)
    np.save("job.npy", SIZES.astype(np.int16))
    np.savez("job.npz", SIZES)
    for name, saved in {"lists": SIZES.tolist(), "tensor": tensor, "tensors": list(tensor)}.items():
        torch.save(saved, f"{name}.pt")
    for name in ("job.npy", "job.npz", "lists.pt", "tensor.pt", "tensors.pt"):
        check(load(name))
        check(load(batch_sizes=name))
    check(load(write("spec.toml", ['batch_sizes = "job.npy"'])))
    np.savez("named.npz", batch_sizes=SIZES, steps=np.arange(5, 17), feature_names=NAMES)
    check(load("named.npz"), first=5)
    assert load("named.npz").feature_names == NAMES
    np.save("matrix.npy", [[1, 2], [3, 4]])
    assert load("matrix.npy").batch_sizes == ((1, 2), (3, 4))
    torch.save([[[5, 6, 7], [0, 1, 3]]] * 2, "batches.pt")
    assert load("batches.pt").trace


def test_an_array_past_the_limit_is_refused_by_its_header():
    np.lib.format.open_memmap("job.npy", "w+", np.int8, (2**24 + 1, 1, 1))
    with pytest.raises(UserError, match="steps are above the limit"):
        load("job.npy")


def test_the_reporters_folder_has_a_workload_for_each_module(tmp_path):
    reporter = TBEBenchmarkParamsReporter(1, bucket=str(tmp_path), path_prefix="reports")
    for module in ("a", "b"):
        for n, sizes in STEPS:
            bags, bag_size = int(sizes.sum()), 9 if n == 10 else 2
            reporter.report_stats(
                torch.tensor([500] * 3),
                torch.tensor([8] * 3),
                n,
                torch.arange(bags * bag_size) % 500,
                torch.arange(bags + 1) * bag_size,
                op_id=module,
                batch_size_per_feature_per_rank=sizes.tolist(),
            )
    first, second = load_workloads(["reports"], {})
    assert (first.name, second.name, first.rows) == ("tbe-a", "tbe-b", (500,) * 3)
    assert first.job.sizes[:, :, 0].tolist() == SIZES.sum(axis=2).tolist()
    worst, _ = load_workloads(["reports"], {"step": "worst", "ranks": "2"})
    assert (worst.steps, worst.bag_size, worst.ranks) == ((10,), (9,) * 3, 2)
