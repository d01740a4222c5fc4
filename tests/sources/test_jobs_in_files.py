"""A known job, written as jobs write it, gives its true sizes or a refusal that has a way on."""

import gzip
import json
import logging.handlers
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import embbench
from embbench.errors import UserError
from tests.support.fake_client import serve_in_process
from tests.support.helpers import QUICK, load_workloads

NAMES = ["user", "clicked_ids", "ad"]
SIZES = np.random.default_rng(0).integers(1, 300, (12, 3, 3))
LOOKUPS = SIZES * np.random.default_rng(1).integers(1, 9, SIZES.shape)
STEPS, RANKS = range(12), range(3)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job").mkdir()


def record(step, rank, sizes=SIZES):
    return {
        "rank": rank,
        "step": step,
        "keys": NAMES,
        "stride_per_key": sizes[step, :, rank].tolist(),
        "length_per_key": LOOKUPS[step, :, rank].tolist(),
    }


def line(step, rank, sizes=SIZES, without=()):
    fields = record(step, rank, sizes).items()
    return " ".join(f"{key}={value}" for key, value in fields if key not in without)


def write(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{each}\n" for each in lines))
    return name


def write_job(name="train.log", form=line):
    return write(name, [form(step, rank) for step in STEPS for rank in RANKS])


def job_of(*sources, **flags):
    (workload,) = load_workloads(sources, flags)
    return workload.job


def is_true(job, steps=STEPS):
    assert job.sizes.tolist() == SIZES[steps].tolist()
    assert job.lookups is None or job.lookups.tolist() == LOOKUPS[steps].tolist()
    return True


def proposed(error):
    patterns = re.findall(r"--match ('[^']*')", str(error))
    return shlex.split(patterns[-1])[0] if patterns else None


FORMS = [
    line,
    lambda step, rank, sizes: json.dumps(record(step, rank, sizes)),
    lambda step, rank, sizes: json.dumps(record(step, rank, sizes), sort_keys=True),
    lambda step, rank, sizes: f"I0102 03:04:05.6 9{rank} a.py:7] {line(step, rank, sizes)}",
    *(
        lambda step, rank, sizes, tag=tag: tag.format(rank) + line(step, rank, sizes, ["rank"])
        for tag in ("[rank{}]:", "[default{}]:", "{}: ", "[pod/t-{}/main] ", "[1,{}]<stdout>:", "")
    ),
]


def random_log(rng):
    """Its text, and whether the job was restarted."""
    form = rng.choice(FORMS)

    def run(steps, sizes=SIZES, word=""):
        waiting = [[word + form(step, rank, sizes) for step in steps] for rank in RANKS]
        text = ""
        while waiting := [lines for lines in waiting if lines]:
            lines = rng.choice(waiting)
            # Two ranks may both print before either ends its line.
            text += lines.pop(0) + ("" if rng.random() < 0.02 else "\n")
            if rng.random() < 0.02:
                text += rng.choice(
                    ["saved 3 files\n", "saving...", "\rStep:  4%|# | 7/9 [00:01<00:02]"]
                )
        return text

    def cut(step):
        whole = form(step, rng.choice(RANKS), SIZES + 3)
        return whole[: rng.randrange(len(whole))]

    is_restarted = rng.random() < 0.4
    resumed = rng.randrange(1, 8) if is_restarted else 0
    text = run(range(resumed))
    if is_restarted:
        text += run(range(resumed, 9), SIZES + 1) + cut(9) + rng.choice(["", "\nKilled\n"])
    text += run(range(resumed, 11))
    if rng.random() < 0.3:
        text += "\n" + run(range(rng.choice([0, 9]), 12), SIZES + 2, "eval ")
    return text + (cut(11) if rng.random() < 0.4 else ""), is_restarted


def outcome_of(seed):
    rng = random.Random(seed)
    text, is_restarted = random_log(rng)
    lines = text.splitlines(keepends=True)
    turn = rng.choice([0, rng.randrange(len(lines))])
    folder = Path(f"job{seed}")
    folder.mkdir()
    (folder / rng.choice(["a.log.1", "a.log.2027-01-02"])).write_text("".join(lines[:turn]))
    (folder / "a.log").write_text("".join(lines[turn:]))
    flags = {"restarted": is_restarted and rng.random() < 0.8}
    # Nothing tells a user who follows --restarted that lines without any rank are of several.
    if not re.search(r"rank|default|pod|stdout|^\d: ", text):
        flags = {}
    for _ in range(2):
        try:
            job = job_of(str(folder), **flags)
        except UserError as error:
            flags["match"] = proposed(error)
            if not flags["match"] or "step" in flags["match"]:  # it would leave steps out
                break
        else:
            assert is_true(job, range(11)), seed
            return "read"
    return "refused"


def test_a_known_job_gives_its_true_figures_or_a_refusal():
    outcomes = [outcome_of(seed) for seed in range(200)]
    assert outcomes.count("read") > len(outcomes) / 2


@pytest.mark.parametrize(
    "form",
    [
        lambda step, rank: f"[pod/trainer-{rank}/main] {line(step, rank, without=['rank'])}",
        lambda step, rank: f"worker {rank} {line(step, rank, without=['rank', 'step'])}",
        lambda step, rank: f"{line(step, rank)}\nval {line(step, rank).replace('step=', 'step=9')}",
        lambda step, rank: "\n".join(
            f"[1,{rank}]<stdout>:{word} {line(step, rank, SIZES + more, ['rank'])}"
            for more, word in enumerate(["train", "eval"])
        ),
    ],
)
def test_a_refusal_proposes_the_match_that_settles_it(form):
    with pytest.raises(UserError) as refusal:
        job_of(write_job(form=form))
    assert is_true(job_of("train.log", match=proposed(refusal.value)))


def test_equal_sizes_do_not_hide_ranks_whose_tag_is_not_read():
    write_job(form=lambda step, rank: f"[pod/t-{rank}] step={step} stride_per_key=[512, 512]")
    with pytest.raises(UserError) as refusal:
        job_of("train.log")
    assert job_of("train.log", match=proposed(refusal.value)).sizes.shape == (12, 2, 3)


def test_more_unfinished_steps_are_left_out_only_by_match():
    lines = [line(step, rank) for step in STEPS for rank in RANKS if step < 8 or rank == 0]
    with pytest.raises(UserError, match="step 8, feature user, rank 1 has no size") as refusal:
        job_of(write("train.log", lines))
    assert is_true(job_of("train.log", match=proposed(refusal.value)), range(8))


def test_match_and_restarted_reach_every_way_in(cli):
    lines = [
        f"it {step % 2} on {rank} stride_per_key=[{step}]" for step in (1, 2, 3) for rank in "01"
    ]
    write("train.log", lines)
    write("spec.toml", ['batch_sizes = "train.log"'])
    match = r"it (?P<step>\d) on (?P<rank>\d)"
    for source in ("train.log", "--batch-sizes=train.log", "spec.toml"):
        params = cli("params", source, "--match", match, "--restarted", "--format=json").json
        assert (params["steps"], params["ranks"], params["batch_size"]["mean"]) == (2, 2, 2.5)
    assert embbench.describe("train.log", match=re.compile(match), restarted=True).steps == 2
    assert cli("params", "train.log", "--match=(").is_refusal("--match", "regular expression")
    assert cli("params", "train.log", "--match=nothing").is_refusal("no line that matches")
    assert cli("params", "train.log", "--match=(?P<rank>on)").is_refusal("group rank", "'on'")


def wide(rank):
    return pd.DataFrame(SIZES[:, :, rank], columns=NAMES).rename_axis("step")


def long(rank):
    return (
        wide(rank)
        .stack()
        .rename_axis(["step", "feature"])
        .to_frame("batch_size")
        .assign(lookups=LOOKUPS[:, :, rank].ravel())
    )


def records(rank):
    return [record(step, rank) for step in STEPS]


WRITERS = {
    "csv": lambda path, rank: wide(rank).to_csv(path),
    "tsv": lambda path, rank: long(rank).to_csv(path, sep="\t"),
    "log": lambda path, rank: write(path, [line(n, rank, without=["rank", "step"]) for n in STEPS]),
    "json": lambda path, rank: write(path, [json.dumps(records(rank), indent=1)]),
    "npy": lambda path, rank: np.save(path, SIZES[:, :, [rank]]),
    "npz": lambda path, rank: np.savez(
        path, stride_per_key=SIZES[:, :, rank], length_per_key=LOOKUPS[:, :, rank], keys=NAMES
    ),
    "pt": lambda path, rank: torch.save(records(rank), path),
    "parquet": lambda path, rank: long(rank).to_parquet(path),
    "lists.parquet": lambda path, rank: pd.DataFrame(records(rank)).to_parquet(path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_for_each_rank_is_one_job_in_any_format(suffix):
    if "parquet" in suffix:
        pytest.importorskip("pyarrow")
    paths = [f"job/sizes_rank{rank}.{suffix}" for rank in RANKS]
    for rank, path in enumerate(paths):
        WRITERS[suffix](path, rank)
    for job in (job_of(*paths), job_of("job"), job_of(batch_sizes="job")):
        assert is_true(job)
        assert (job.lookups is None) == (suffix in ("csv", "npy"))


def test_parquet_names_its_missing_engine(cli, monkeypatch):
    for engine in ("pyarrow", "fastparquet"):
        monkeypatch.setitem(sys.modules, engine, None)
    assert cli("params", write("sizes.parquet", ["PAR1"])).is_refusal("pip install pyarrow")


def test_a_ranks_rows_are_not_taken_for_features():
    for rank in RANKS:
        np.save(f"job/rank{rank}.npy", np.full((12, 3), 512))
    with pytest.raises(UserError, match=r"rank0.npy: .* its rows could be steps"):
        job_of("job")


def test_whole_jobs_with_numbers_in_their_names_stay_apart():
    for count in (2, 3):
        np.save(f"gpu{count}.npy", SIZES[:, :, :count])
    assert [each.ranks for each in load_workloads(["gpu2.npy", "gpu3.npy"], {})] == [2, 3]


def test_rotated_logs_are_read_in_their_order():
    for rank in RANKS:
        handler = logging.handlers.RotatingFileHandler(f"job/rank{rank}.log", "a", 99, 20)
        for step in STEPS:
            handler.emit(logging.makeLogRecord({"msg": line(step, rank, without=["step"])}))
        handler.close()
    packed = Path("job/rank0.log.10")
    Path(f"{packed}.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    assert is_true(job_of("job")) and is_true(job_of(*map(str, sorted(Path("job").iterdir()))))


def test_a_restart_under_another_name_comes_last():
    lost = SIZES + (np.arange(12) > 4)[:, None, None]
    write("job/train.log", [line(step, rank, lost) for step in range(8) for rank in RANKS])
    write("job/resumed.log", [line(step, rank) for step in range(5, 12) for rank in RANKS])
    assert is_true(job_of("job", restarted=True))


def test_a_folder_may_hold_files_that_plainly_have_no_sizes():
    write_job("job/train.log")
    write("job/config.json", ['{"layers": [512, 256]}'])
    write("job/metrics.csv", ["step,loss", "0,0.5"])
    write("job/notes.txt", ["run 3 of the new model"])
    torch.save({"weights": torch.ones(2)}, "job/checkpoint_5.pt")
    assert is_true(job_of("job"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train.log.1.bz2", b"BZh\0", "not a text file"),
        ("sizes.csv", b"step,user\n0,x1\n1,5", "'x1' is not a whole number"),
        ("rank3.log", b"Killed", "named after a rank"),
    ],
)
def test_any_other_file_in_a_folder_is_an_error(name, content, cause):
    write_job("job/train.log")
    Path("job", name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        job_of("job")


def test_the_ranks_share_lookups_that_are_counted_for_all():
    write("t.log", ["step=1 stride_per_key_per_rank=[[1, 3], [0, 0]] length_per_key=[9, 0]"])
    assert job_of("t.log").lookups.tolist() == [[[2, 7], [0, 0]]]


def test_a_logs_lookups_give_the_bag_sizes_unless_the_user_does():
    def bag_size(*sources, **flags):
        return load_workloads(sources, flags)[0].bag_size

    means = LOOKUPS.sum(axis=(0, 2)) / SIZES.sum(axis=(0, 2))
    assert bag_size(write_job()) == bag_size("train.log", batch_size=8) == pytest.approx(means)
    assert bag_size("train.log", step=3) == pytest.approx(LOOKUPS[3].sum(1) / SIZES[3].sum(1))
    assert bag_size("train.log", bag_size=2) == (2, 2, 2)
    assert job_of("train.log", bag_size=2).lookups is None
    write("spec.json", [json.dumps({"features": {name: {} for name in NAMES[::-1]}})])
    assert bag_size("spec.json", batch_sizes="train.log") == pytest.approx(means[::-1])
    features = {name: {"bag_size": 4} for name in NAMES[::-1]}
    write("spec.json", [json.dumps({"features": features, "batch_sizes": "train.log"})])
    job = job_of("spec.json")
    assert (job.sizes.tolist(), job.lookups) == (SIZES[:, ::-1].tolist(), None)


def test_params_of_sizes_alone_make_nothing_up(cli):
    write("sizes.csv", ["feature,r0,r1", "user,256,192", "clicked,64,0"])
    params = cli("params", "sizes.csv", "--format=json", "-o", "p.json").json
    assert [params[key] for key in ("indices", "bag_size", "table_bytes")] == [None] * 3
    user = params["per_feature"][0]
    assert {user[key] for key in ("rows", "dim", "indices", "unique_rows", "zipf")} == {None}
    assert params["caveats"] == [] and cli("show", "p.json", "--format=json").json == params
    lines = cli("params", "sizes.csv", "--details").out.splitlines()
    assert "Workload sizes: 2 features x 2 ranks" in lines
    assert ["feature", "batch", "mean", "std", "min", "max", "total"] in map(str.split, lines)
    assert embbench.describe("sizes.csv").to_frame().bag_size_mean.isna().all()
    given = embbench.describe("sizes.csv", rows=10, dim=4)
    assert (given.table_bytes, given.indices) == (2 * 10 * 4 * 4, None)
    assert embbench.describe("sizes.csv", bag_size=3).indices == 3 * 512

    logged = embbench.describe(write_job())
    assert logged.indices == LOOKUPS[logged.typical_step].sum()
    assert logged.worst_step == LOOKUPS.sum(axis=1).max(axis=1).argmax()
    assert embbench.describe("train.log", step=3).indices == LOOKUPS[3].sum()


def test_a_run_says_what_it_assumed(cli, monkeypatch):
    serve_in_process(monkeypatch)
    flags = "--backend=torch", "--phase=forward", "--format=json", "--rows=9"
    (record,) = cli("run", write_job(), *QUICK, *flags).json["workloads"].values()
    (note,) = (note["text"] for note in record["caveats"] if note["kind"] == "not-in-file")
    assert re.findall(r"--[\w-]+", note) == ["--dim", "--zipf"]


def test_the_guides_line_under_torchrun_with_two_ranks_on_one_stdout():
    pytest.importorskip("torchrec")
    guide = (Path(__file__).parents[2] / "docs/describe.md").read_text()
    printing = re.search(r"```py\n(.*?)```", guide, re.DOTALL)[1]
    script = f"""
import torch, torch.distributed as dist
from torchrec import KeyedJaggedTensor
dist.init_process_group("gloo")
for step in range(200):
    sizes = [4, 4] if step % 2 else [1 + dist.get_rank(), step]
    kjt = KeyedJaggedTensor(
        ["user", "item"],
        torch.zeros(3 * sum(sizes), dtype=torch.long),
        lengths=torch.full([sum(sizes)], 3),
        stride_per_key_per_rank=None if step % 2 else [[size] for size in sizes],
    )
    exec({printing!r})
"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with open("train.log", "w") as log:
        subprocess.run(
            [*torchrun, *local, write("train.py", [script])],
            stdout=log,
            stderr=log,
            check=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
    job = job_of("train.log")
    wanted = [[[4, 4], [4, 4]] if step % 2 else [[1, 2], [step, step]] for step in range(200)]
    assert (job.sizes.tolist(), job.lookups.tolist()) == (wanted, (3 * np.array(wanted)).tolist())
