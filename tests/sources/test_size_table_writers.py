"""Matrices and jobs, sent through the writers of pandas, NumPy and torch."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from embbench.errors import UserError
from tests.support.helpers import load_workloads, parse_size_table

NAMES = ["user", "device", "size", "rank_score"]
WRITERS = {
    "csv": lambda frame: frame.to_csv(),
    "tsv": lambda frame: frame.to_csv(sep="\t"),
    "spaces": lambda frame: frame.to_csv(sep=" "),
    "floats": lambda frame: (frame * 1.0).to_csv(sep=";", decimal=","),
    "markdown": lambda frame: frame.to_markdown(),
    "string": lambda frame: frame.to_string(),
    "columns": lambda frame: frame.to_json(),
    "index": lambda frame: frame.to_json(orient="index"),
    "split": lambda frame: frame.to_json(orient="split"),
}
BARE_WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False),
    "markdown": lambda frame: frame.to_markdown(index=False),
    "string": lambda frame: frame.to_string(index=False),
    "records": lambda frame: frame.to_json(orient="records"),
    "table": lambda frame: frame.to_json(orient="table"),
    "dict": lambda frame: repr(frame.to_dict("list")),
}


def matrices(least_side):
    shapes = st.tuples(st.integers(least_side, 4), st.integers(least_side, 3))
    sizes = st.integers(0, 3) | st.integers(0, 99_999)
    return arrays(np.int64, shapes, elements=sizes).filter(np.any)


def labelled(matrix):
    return pd.DataFrame(matrix, NAMES[: len(matrix)]).rename_axis(index="feature", columns="rank")


def savetxt(matrix, **options):
    np.savetxt(text := io.StringIO(), matrix, **options)
    return text.getvalue()


def texts_with_labels(matrix):
    frame = labelled(matrix)
    plain = frame.rename_axis(index=None, columns=None)
    ranked = plain.add_prefix("rank")
    long = frame.stack().rename("batch_size")
    pivot = long.reset_index().pivot(index="feature", columns="rank").loc[frame.index]
    for shaped in (frame, frame.T, plain, plain.T, ranked, ranked.T, long, ranked.stack()):
        yield from (write(shaped) for write in WRITERS.values())
    yield from (pivot.to_csv(), pivot.to_string(), pivot.to_markdown(), str(long))
    melted = ranked.rename_axis("feature").reset_index().melt("feature")
    for flat in (long.reset_index(), melted, frame.T.reset_index().rename_axis(columns=None)):
        yield from (write(flat) for write in BARE_WRITERS.values())
        yield from (flat.to_csv(), flat.to_json(), flat.to_string(), flat.to_markdown())
    yield repr(dict(zip(NAMES, matrix, strict=False)))
    yield savetxt(matrix, header=" ".join(ranked.columns))
    yield savetxt(matrix, fmt="%d", delimiter=",", header=",".join(ranked.columns))
    for printed in (matrix, matrix * 1.0, matrix.astype("int32"), torch.tensor(matrix).double()):
        yield from (str(printed), repr(printed))
    numbered = pd.DataFrame(matrix)
    yield from (numbered.to_csv(), str(numbered), numbered.to_markdown())
    yield from (numbered.to_json(orient=orient) for orient in ("split", "values", "records"))


def read(text):
    return [list(row) for row in parse_size_table(text, ".txt").batch_sizes]


@settings(max_examples=4, derandomize=True, deadline=None, phases=[Phase.generate])
@given(matrices(least_side=2))
def test_labels_or_the_documented_orientation_give_the_matrix(matrix):
    for text in texts_with_labels(matrix):
        assert read(text) == matrix.tolist(), text


@settings(max_examples=8, derandomize=True, deadline=None, phases=[Phase.generate])
@given(matrices(least_side=1))
def test_any_writer_gives_the_matrix_or_a_refusal(matrix):
    frame = pd.DataFrame(matrix)
    texts = [write(frame) for write in (WRITERS | BARE_WRITERS).values()]
    texts += [savetxt(matrix), frame.to_csv(index=False, header=False), *texts_with_labels(matrix)]
    for text in texts:
        try:
            assert read(text) == matrix.tolist(), text
        except UserError:
            continue


SIZES = np.arange(24).reshape(4, 2, 3) * 7
STEPS = [10, 20, 30, 40]
JOB = pd.Series(
    SIZES.ravel(),
    pd.MultiIndex.from_product([STEPS, ["a", "b"], range(3)], names=["step", "feature", "rank"]),
    name="batch_size",
)


@pytest.mark.parametrize(
    "text",
    [
        JOB.to_csv(),
        JOB.to_string(),
        JOB.reset_index().to_csv(),
        JOB.reset_index().to_json(orient="records"),
        JOB.reset_index().iloc[:, ::-1].rename(columns={"step": "global_step"}).to_csv(index=False),
        JOB.unstack("rank").to_csv(),
        JOB.unstack("rank").to_string(),
        JOB.unstack("rank").add_prefix("rank").assign(total=SIZES.sum(axis=2).ravel()).to_csv(),
        JOB.unstack("feature").to_csv(),
        JOB.unstack("step").to_string(),
    ],
    ids=range(10),
)
def test_a_table_with_steps_is_a_job(text):
    table = parse_size_table(text, ".csv")
    assert table.job.sizes.tolist() == SIZES.tolist()
    assert (table.job.numbers.tolist(), table.feature_names) == (STEPS, ("a", "b"))


def test_a_list_of_matrices_is_a_job():
    for text in (json.dumps(SIZES.tolist()), str(SIZES)):
        assert parse_size_table(text, ".txt").job.sizes.tolist() == SIZES.tolist()


def test_steps_without_a_rank_column_are_of_one_rank():
    table = parse_size_table("iteration,feature,batch_size\n1,a,5\n1,b,6\n0,a,7\n0,b,8", ".csv")
    assert table.job.sizes.tolist() == [[[7], [8]], [[5], [6]]]


@pytest.mark.parametrize("flags", [{"restarted": True}, {"match": "train|^0"}])
def test_a_tables_differing_copies_need_a_flag(tmp_path, flags):
    lines = "step,phase,rank,a 0,x,0,1 0,x,1,2 1,x,0,3 1,x,1,4 1,train,0,5 1,train,1,6"
    (path := tmp_path / "t.csv").write_text(lines.replace(" ", "\n"))
    with pytest.raises(UserError, match=r"line 4 \('1,x,0,3'\) and in line 6"):
        load_workloads([str(path)], {})
    assert load_workloads([str(path)], flags)[0].job.sizes.tolist() == [[[1, 2]], [[5, 6]]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.json", '{"user": [256, 192], "item": [64, 0]}'),
        ("frame.json", '{"rank0": {"user": 256, "item": 64}, "rank1": {"user": 192, "item": 0}}'),
        (
            "long.json",
            labelled([[256, 192], [64, 0]]).stack().reset_index(name="batch_size").to_json(),
        ),
        ("tensor.txt", "tensor([[256, 192],\n        [ 64,   0]], device='cuda:0')"),
    ],
)
def test_as_a_workload(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load_workloads([str(tmp_path / name)], {})[0].batch_sizes == ((256, 192), (64, 0))


def test_a_misspelt_spec_is_no_dict_of_names(tmp_path):
    (tmp_path / "spec.json").write_text('{"dims": [4, 8]}')
    with pytest.raises(UserError, match="'dim'"):
        load_workloads([str(tmp_path / "spec.json")], {})


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor, pd.DataFrame])
def test_a_print_that_leaves_sizes_out_is_refused(kind):
    with pytest.raises(UserError, match="the print leaves sizes out"):
        read(repr(kind(np.ones((400, 4), dtype=int))))
