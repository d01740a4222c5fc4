"""Tables with ranks as lines, or with lines and columns that are no sizes."""

import pytest

from embbench.errors import UserError
from tests.support.helpers import read_size_table

MEANT = ((256, 64), (192, 0), (5, 7))


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "t.csv").write_text(text.replace("/", "\n"))
        return read_size_table(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "gpu,a,b,c/0,256,192,5/1,64,0,7",
        "GPU id,a,b,c/1,64,0,7/0,256,192,5",
        ",a,b,c/rank0,256,192,5/rank1,64,0,7",
        "a,b,c/GPU 0,256,192,5/GPU 1,64,0,7",
        ",f0,f1,f2/0,256,192,5/1,64,0,7",
        "feature,r0,r1/a,256,64/b,192,0/c,5,7/Mean batch size,151,24",
        "r0,256,192,5/r1,64,0,7",
        "rank,a,b,c,total/0,256,192,5,453/1,64,0,7,71/Total,320,192,12,524",
        "device,a,b,c/cuda:0,256,192,5/cuda:1,64,0,7/mean,160,96,6",
        "feature,r0,r1/a,256,64/b,192,0/c,5,7/Average,151,23.67",
        "feature,r0,r1/a,256,64/b,192,0/c,5,7/Total,453,71/Max,256,64",
        "process,a,b,c/proc0,256,192,5/proc1,64,0,7/p95,246.4,182.4,7",
        "name,a,b,c/GPU 0 (A100),256,192,5/GPU 1 (A100),64,0,7",
        "feature,r0,r1/a,256,64/b,192,0/c,5,7/Overall average,151,24/mean (all),151,24",
        "r0,r1,feature/256,64,a/192,0,b/5,7,c/151,24,mean",
        ",a,b,c/0,256,192,5/1,64,0,7",
        "a,b,c/256,192,5/64,0,7",
        "host,a,b,c/east,256,192,5/west,64,0,7",
        "rank,a,b,c,avg/0,256,192,5,151/1,64,0,7,23.7",
        "feature,east,west/a,256,64/b,192,0/c,5,7",
        "feature,GPU 1,GPU 2/Total,453,71/a,256,64/b,192,0/c,5,7",
        "feature  rank 0  rank 1/a 256 64/b 192 0/c 5 7",
        "```csv/feature,r0,r1/a,256,64/b,192,0/c,5,7/```",
        "# a,b,c/256,192,5/64,0,7",
        "# batch sizes/256 64/192 0/5 7",
        "feature,gpu,batch_size/a,0,256/a,1,64/b,0,192/b,1,0/c,0,5/c,1,7",
    ],
)
def test_it_is_read_as_meant(read, text):
    table = read(text)
    assert table.batch_sizes == MEANT and table.feature_names in (
        (),
        ("a", "b", "c"),
        ("f0", "f1", "f2"),
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("feature,gpu,r0,r1/a,0,256,64/b,1,192,0", "'gpu'"),
        ("feature,r0,r1,gpu/a,256,64,0/b,192,0,1", "'gpu'"),
        ("where,user,item/east,256,192/west,64,0", "line 1, column 2: 'user' could name"),
        ("Batch sizes/5 6/7 8", "'Batch' could name"),
        ("# user item/5 6/7 8", "'user item' could be a comment"),
        ("feature,rank0,rank2,rank3/a,1,2,3", "no sizes for rank 1"),
        ("feature,rank,latency/a,0,1", "column 3: 'latency'"),
        ("step,a/0,1/last,2", "line 3, column 1: 'last' is not the number of a step"),
        ("feature,0,2/a,1,2", "no sizes for rank 1"),
        ("rank,a/0,1/2,3", "no sizes for rank 1"),
        ("feature,rank0,rank0/a,1,2", "column 3: 'rank0' repeats"),
        ("feature,r0,r1/a,,/b,1,2", "line 2, column 2: '' is empty"),
        ("feature,r0/a,1/b,2/total,4", "line 4, column 1: 'total' .* does not agree"),
        ("feature,r0/a,1/b,2/Average,4", "'Average' .* does not agree"),
        ("feature,r0/a,1.23457e+06", "was rounded"),
        ("feature,rank,batch_size,loss/a,0,1,2", "column 4: 'loss'"),
        ("step,feature,batch_size/0,a,1/0,a,2", "step 0, feature a, rank 0 has different"),
        ("step,feature,batch_size/0,a,1/0,b,2/1,a,3/2,a,1", "step 1, feature b"),
        ('{"0": {"0": 1, "1": 2}, "1": {"0": 3, "1": 4}}', "either level"),
        ("feature,rank0,rank1,p50/a,256,64,150/b,192,0,96", "'p50'"),
        ("rank,world_size,a/0,2,256/1,2,64", "'world_size'"),
        ("slot,a,b/0,256,192/1,64,0", "could start an index"),
        ("rank,node,a/0,0,256/1,0,64", "'node'"),
        ("rank,a,b,Avg/0,4,2,3/1,6,2,9", "'Avg'"),
        ("feature,rank,size/a,0,4/mean,0,4", "'mean'"),
    ],
)
def test_or_refused_with_the_cause(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)


@pytest.mark.parametrize("name", ["device", "size", "total", "mean", "rank_score"])
@pytest.mark.parametrize(
    "text",
    [
        ",a,@,c/0,256,192,5/1,64,0,7",
        "rank,a,@,c/0,256,192,5/1,64,0,7",
        "feature,r0,r1/a,256,64/@,192,0/c,5,7",
        "feature,rank,size/a,0,256/a,1,64/@,0,192/@,1,0/c,0,5/c,1,7",
        '{"a": [256, 64], "@": [192, 0], "c": [5, 7]}',
    ],
)
def test_a_feature_may_have_a_name_that_titles_use(read, text, name):
    table = read(text.replace("@", name))
    assert (table.batch_sizes, table.feature_names) == (MEANT, ("a", name, "c"))


def test_a_first_size_of_zero_is_no_header(read):
    assert read("| batch_size |/|---:|/| 0 |/| 7 |").batch_sizes == ((0,), (7,))


def test_a_feature_named_device_may_be_the_first_column(read):
    assert read(",device,user/0,7,41/1,5,500").batch_sizes == ((7, 5), (41, 500))
