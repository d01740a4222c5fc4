"""Tables with ranks as lines, or with lines and columns that are no sizes."""

import pytest

from embbench.errors import UserError
from embbench.sources.size_tables import read_size_table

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
        "process,a,b,c/proc0,256,192,5/proc1,64,0,7/p95,250,180,7",
        "name,a,b,c/GPU 0 (A100),256,192,5/GPU 1 (A100),64,0,7",
        "feature,r0,r1/a,256,64/b,192,0/c,5,7/Overall average,151,24/mean (all),151,24",
        "r0,r1,feature/256,64,a/192,0,b/5,7,c/151,24,mean",
        "feature,p49,p50/a,256,64/b,192,0/c,5,7",
        "feature,gpu,batch_size/a,0,256/a,1,64/b,0,192/b,1,0/c,0,5/c,1,7",
    ],
)
def test_it_is_read_as_meant(read, text):
    table = read(text)
    assert table.matrix == MEANT and table.names in ((), ("a", "b", "c"), ("f0", "f1", "f2"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("feature,gpu,r0,r1/a,0,256,64/b,1,192,0", "'gpu'"),
        ("feature,r0,r1,gpu/a,256,64,0/b,192,0,1", "'gpu'"),
        ("host,user,item/node0,256,64/node1,192,32", "'host'"),
        ("feature,rank0,rank1,p50/a,256,64,160/b,192,0,96", "'p50'"),
        ("rank,world_size,a/0,2,256/1,2,64", "'world_size'"),
        ("slot,a,b/0,256,192/1,64,0", "counts up"),
        ("rank,node,a/0,0,256/1,0,64", "'node'"),
        ("rank,a,b,avg/0,4,2,3/1,6,2,4", "'avg'"),
        ("feature,rank,size/a,0,4/mean,0,4", "'mean'"),
    ],
)
def test_or_refused_with_the_cause(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("256,192/64,0/160,96", "average"),
        ("a,256,192/b,64,0/everything,320,192", "sum"),
        ("where,user,item/east,256,192/west,64,0", "read as ranks"),
        (",user,item/0,256,192/1,64,0", "read as ranks"),
    ],
)
def test_what_may_be_meant_otherwise_is_pointed_out(read, text, words):
    assert words in read(text).notes[0].text
