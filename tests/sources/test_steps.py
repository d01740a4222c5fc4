import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from fbgemm_gpu.tbe.monitoring.bench_params_reporter import TBEBenchmarkParamsReporter
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from embbench.errors import UserError
from embbench.sources.load import load_model
from embbench.sources.options import WorkloadOptions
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


def kinds(workload):
    return [note.kind for note in workload.notes if note.kind != "not-in-file"]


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
        "iter {n} | optimizer step: 35 ms | {key}={list}",
        "INFO | trainer:step:88 - iter {n} {key}={list}",
        "step={n} {key}={list}, next evaluation at step 500",
        '{{"trainer/global_step": {n}, "{key}": {list}}}',
        '{{"log": "{{\\"step\\": {n}, \\"{key}\\": {list}}}\\n"}}',
        "Step {n} loss 0.69\n{key}={list}",
        "{key}={list}\nStep 7 is the next to be saved",
        "step={n} {key}={list}\n    {key}=[[size] for size in sizes],",
        "step_idx={n} {key}={scalars}",
        "step={n} {key}={rows}",
        "step={n} {key}={tuples}",
        "step={n} {key}={named}",
        "INFO step:88 step={n} {key}={list}",
        "INFO __main__:train_step:42 - Iteration {n} {key}={list}",
        "Step 7:  4%|# | 7/300 [00:01<00:02, global_step=7]step={n} micro_step=0 {key}={list}",
        "step={n} stride_per_key=[1, 2, 3] {key}={list}\n    stride_per_key=None,",
    ],
)
def test_a_log_gives_every_step(line):
    lines = [
        line.format(
            n=n + 100,
            key=KEY,
            list=sizes.tolist(),
            array=sizes,
            scalars=list(map(list, sizes)),
            rows=list(torch.tensor(sizes).int()),
            tuples=tuple(map(tuple, sizes.tolist())),
            named=dict(zip(NAMES, sizes.tolist(), strict=True)),
            tensor=torch.tensor(sizes).int(),
            floats=torch.tensor(sizes).float(),
        )
        for n, sizes in STEPS
    ]
    workload = load(write("job.log", lines))
    check(workload, first=100 if "{n}" in line else 0)
    assert not kinds(workload)


@pytest.mark.parametrize(
    "prefix",
    [
        *("[rank{}]:", "[default{}]:", "{}: ", "03:04:05 [rank{}]: "),
        "2026-01-02T03:04:05.678Z stdout F [trainer{}]:",
    ],
)
def test_wrapped_columns_of_ranks_are_interleaved(prefix):
    lines = []
    for n, _ in STEPS:
        printed = [f"step={n} {KEY}={torch.tensor(column(n, rank))}".split("\n") for rank in (0, 1)]
        for pair in zip(*printed, strict=True):
            lines += [prefix.format(rank) + pair[rank] for rank in (1, 0)] + ["[INFO] 3 saved"]
    check(load(write("job.log", lines)))


@pytest.mark.parametrize("tag", ["[GPU {}]", "rank_id={}", "rank {} node-rank 0"])
def test_ranks_without_step_numbers_are_not_taken_for_steps(tag):
    lines = [
        f"{tag.format(rank)} {KEY}={column(n, rank).tolist()}" for n, _ in STEPS for rank in (1, 0)
    ]
    check(load(write("job.log", lines)))


def test_steps_below_their_matrices_are_not_taken_for_the_next_ones():
    lines = [f"{KEY}={sizes.tolist()}\nstep {n + 100} done" for n, sizes in STEPS]
    check(load(write("job.log", ["Resuming from step 100", *lines])))


def test_names_are_read_as_json_wrote_them():
    names = ("café", "a[0]", "a[1]")
    lines = [json.dumps({"features": names, KEY: sizes.tolist()}) for sizes in SIZES]
    assert load(write("job.jsonl", lines)).feature_names == names


@pytest.mark.parametrize("after_the_cut", ["slurmstepd: error: JOB 12 CANCELLED\n", ""])
def test_a_job_that_is_killed_in_a_line_and_restarted(after_the_cut):
    lines = [f"step={n} {KEY}={sizes.tolist()}" for n, sizes in STEPS]
    cut = lines[8][:-9] + after_the_cut + lines[6]
    check(load(write("same.log", [*lines[:8], cut, *lines[7:]])))
    write("job.log", [*lines[:7], f"step=7 {KEY}={[[9, 9]] * 3}", cut, *lines[7:]])
    with pytest.raises(UserError, match=r"line 8 \('step=7.*step=7.*--match.*--restarted"):
        load("job.log")
    workload = load("job.log", restarted=True)
    check(workload)
    assert kinds(workload) == ["lines-cut-off"]


@pytest.mark.parametrize("name", ["gpu8_rank{}.log", "r{}.log", "rank{}.json", "attempt_0/{}.log"])
def test_the_rank_comes_from_the_files_name(tmp_path, name):
    files = []
    for attempt, steps in enumerate([range(8), range(6, 12)] if "/" in name else [range(12)]):
        (tmp_path / f"attempt_{attempt}").mkdir()
        for rank in (0, 1):
            lines = [json.dumps({"step": n, KEY: column(n, rank).tolist()}) for n in steps]
            files.append(write(name.replace("_0", f"_{attempt}").format(rank), lines))
    check(load(*files))


def jagged_line(step, names, matrix):
    lengths = torch.zeros(int(matrix.sum()), dtype=torch.int64)
    batch = KeyedJaggedTensor(
        list(names), lengths[:0], lengths=lengths, stride_per_key_per_rank=matrix.tolist()
    )
    return f"{step=} {batch.keys()=} {batch.stride_per_key_per_rank()=}"


def test_a_log_for_each_rank_is_one_workload(tmp_path):
    (tmp_path / "logs").mkdir()
    ran = {0: [*range(8), *range(6, 12)], 1: range(1, 11)}
    files = [
        write(f"logs/train.rank{rank}.log", [jagged_line(n, NAMES, column(n, rank)) for n in steps])
        for rank, steps in ran.items()
    ]
    for workload in (load(*files), load("logs"), load(batch_sizes="logs")):
        check(workload, ran[1])
        assert workload.feature_names == NAMES
        assert kinds(workload) == ["steps-left-out"]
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
        f"[rank{rank}]: " + jagged_line(n, NAMES[held], sizes[held])
        for n, sizes in STEPS
        for rank, held in enumerate([slice(0, 2), slice(1, 3)])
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
    assert kinds(workload) == ["lines-cut-off"]


def test_steps_that_begin_anew_in_each_epoch_are_all_kept():
    lines = [f"epoch {n // 4} step {n % 4} {KEY}={sizes.tolist()}" for n, sizes in STEPS]
    workload = load(write("job.log", [f"keys={list(NAMES)}", *lines]))
    check(workload)
    assert workload.feature_names == NAMES


def test_an_epoch_on_its_own_line_counts_only_where_the_steps_begin_anew():
    lines = [f"Epoch {n // 4}\nloading\nstep {n % 4} {KEY}={sizes.tolist()}" for n, sizes in STEPS]
    check(load(write("epochs.log", lines)))
    lines = [f"step {n} {KEY}={sizes.tolist()}" for n, sizes in STEPS]
    check(load(write("restart.log", [*lines[:9], "Resuming in epoch 1", *lines[6:]])))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["K=tensor([[1, 2],", "...,", "[3, 4]])"], "line 1: .* is not 2 x 2 sizes"),
        (["K=[[1,2],[3,4]]", "K=[[1,2],[3]]"], "line 2: .* is not 2 x 2 sizes"),
        (["K=[[1,2],[3],[4,5,6]]"], "line 1: .* is not 3 x 2 sizes"),
        (["K=[[1,2]]", "K=[[1,-2]]"], "line 2: .* is not 1 x 2 sizes"),
        (["K=[[1,2]]", "K=[[1,2.5]]"], "line 2: .* is not 1 x 2 sizes"),
        (["K=[[1,2]]", "K=[[1,nan]]"], "line 2: .* is not 1 x 2 sizes"),
        (["K=tensor([[1.2346e+05, 2.0000e+00]])"], "is not 1 x 2 sizes"),
        (["K=[[1,2]] length_per_key=[3, 4]"], "is not 1 x 1 lookups"),
        (["step=0 K=[[1],[2]]", "step=1 K=[[1,2],[3,4]]"], "different numbers of ranks"),
        (["step=0 K=[[1]]", "step=1 K=[[1],[2]]"], "have different features"),
        (["K=[]", "K=None"], "line 1: an empty matrix means a fixed batch"),
        (["step=0 K=[[1]]", "K=[[1]]"], "only one shows a step"),
        (["step=0 rank=0 K=[[1]]", "step=1 K=[[1]]"], "only one shows a rank"),
        (["rank=0 K=[[1,2]]", "rank=1 K=[[3,4]]"], "different sizes in line 1 .* line 2"),
        (["step=0 K=[1] lookups=[2]", "step=0 K=[1] lookups=[3]"], "different lookups"),
        (["rank=0 K=[[1]]", "rank=2 K=[[3]]"], "no sizes for rank 1"),
        (["rank 0/3 K=[[1]]", "rank 1/3 K=[[3]]"], "no sizes for rank 2"),
        (["rank=0 K=[[1]]", "rank=1 K=[[3]]", "rank=0 K=[[1]]"], "print step=N"),
        (["rank=0 K=[[1],", "rank=1 K=[[3],", "[2]]", "[4]]"], "line 1 .* is cut off"),
        (["step=0 a.K=[1] b.K=[2]"], "line 1 has .* twice"),
        (["K=[[1]]", "K=[[2]]"], "neither a step nor a rank"),
        (["K=[[1,2]]", "K=[[1,2]]", "K=[[3,4]]", "K=[[3,4]]"], "steps or copies"),
        (["K=[[1,2]]", "K=[[1,", "K=[[3,4]]"], "line 2 .* is cut off, and shows no step"),
        (["step=0 K=[1]", "step=1 K=[", "step=2 K=[1]"], "step 1, .* line 2 .* is cut off"),
        (["keys=['a'] K=[[1],[2]]"], "0 lists of as many keys"),
        (["dense_keys=['a'] sparse_keys=['b'] K=[1]"], "2 lists of as many keys"),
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
    check(load(write("gpu8.log", lines("default"))))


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


def test_steps_are_saved_as_records_or_by_number():
    torch.save([{"step": n + 5, KEY: sizes.tolist(), "keys": NAMES} for n, sizes in STEPS], "a.pt")
    torch.save({n + 5: torch.tensor(sizes) for n, sizes in STEPS}, "b.pt")
    np.savez("c.npz", *SIZES)
    check(load("a.pt"), first=5)
    check(load("b.pt"), first=5)
    check(load("c.npz"))


@pytest.mark.parametrize("name", ["job.npy", "job.pt"])
def test_a_file_that_was_saved_to_in_each_step_is_refused(name):
    with open(name, "wb") as file:
        for sizes in SIZES:
            np.save(file, sizes) if name == "job.npy" else torch.save(sizes.tolist(), file)
    with pytest.raises(UserError, match="saved to several times"):
        load(name)


LONG = pd.DataFrame(
    [(n, NAMES[feature], rank, size) for (n, feature, rank), size in np.ndenumerate(SIZES)],
    columns=["step", "feature", "rank", "batch_size"],
)


def pivoted(frame):
    return frame.pivot_table("batch_size", ["step", "feature"], "rank", sort=False)


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        (LONG.to_json(orient="records", lines=True), None),
        (LONG.to_markdown(tablefmt="grid"), None),
        (LONG.to_markdown(tablefmt="fancy_grid"), None),
        (LONG.astype({"step": float}).to_csv(sep=";", decimal=","), None),
        (LONG.rename(columns={"step": "batch_idx"}).to_csv(), None),
        (LONG[:48].to_csv(index=False) + LONG[36:].to_csv(index=False), None),
        (LONG[:-1].to_csv(), 11),
        (pivoted(LONG)[:-1].to_csv(), 11),
        (pivoted(LONG.query("step != 0 or rank == 0")).to_csv(), 0),
        (LONG.assign(epoch=LONG.step // 5, step=LONG.step % 5).to_csv(), None),
    ],
    ids=lambda value: "",
)
def test_a_table_gives_every_step(text, lacking):
    workload = load(write("job.txt", [text]))
    check(workload, [n for n, _ in STEPS if n != lacking])
    assert kinds(workload) == ["steps-left-out"] * (lacking is not None)


@pytest.mark.parametrize("mark", ",.")
def test_a_spreadsheet_groups_the_digits_of_steps(mark):
    lines = ["step;feature;rank0", "500;a;5", f"1{mark}000;a;6", f"1{mark}500;a;7"]
    assert load(write("job.csv", lines)).job.numbers.tolist() == [500, 1000, 1500]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# step 0\n5 6\n7 8\n# step 1\n5 6\n7 9", "comments number several steps"),
        ("5 6\n7 8\n\n" * 3, "3 blocks of 2 lines could be steps"),
        ("step,a/rank0,a/rank1,b/rank0,b/rank1\n0,5,6,7,8", "a feature or a rank"),
        ("step,feature,rank0,rank1\n0,a,5,\n1,a,6,", "step 0, feature a, rank 1 has no size"),
        (pivoted(LONG.query("step != 4 or rank == 0")).to_csv(), "step 4, .* rank 1 has no size"),
    ],
)
def test_a_table_that_hides_steps_or_ranks_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        load(write("job.txt", [text]))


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
    split = load_workloads(["reports"], {"ranks": "2"})[0].job.sizes
    assert set((split[:, :, 0] - split[:, :, 1]).flat) == {-1, 0, 1}
    worst, _ = load_workloads(["reports"], {"step": "worst", "ranks": "2"})
    assert (worst.steps, worst.bag_size, worst.ranks) == ((10,), (9,) * 3, 2)
