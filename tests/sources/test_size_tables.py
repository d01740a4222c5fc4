import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embbench.errors import UserError
from tests.support.helpers import read_size_table

MATRIX = ((64, 2048), (1000, 0), (7, 12))
CLEAN = "feature,r0,r1\nuser,64,2048\nitem,1000,0\ncafé,7,12\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "sizes.csv").write_bytes(text.encode(encoding))
        return read_size_table(tmp_path / "sizes.csv")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    table = read(CLEAN.replace("\n", newline), encoding)
    assert (table.batch_sizes, table.feature_names) == (MATRIX, ("user", "item", "café"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), "line 4, character 4: the byte 0xE9 is not UTF-8.*CSV UTF-8"),
        (CLEAN.encode() + b"b\xff,1,2", "line 5, character 2: the byte 0xFF"),
        (b"\xef\xbb\xbfab\xff,1,2", "line 1, character 3"),
        (CLEAN.encode("utf-16")[:-1], "line 4, character 10.*UTF-16"),
        (b"\x89PNG\0\0", "not a text file"),
    ],
)
def test_a_byte_that_does_not_decode_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "sizes.csv").write_bytes(content)
    with pytest.raises(UserError, match=words):
        read_size_table(tmp_path / "sizes.csv")


@pytest.mark.parametrize(
    "text",
    [
        "64,2048\n1000,0\n7,12",
        "a,64,2048\nb,1000,0\nc,7,12",
        "r0\tr1\n64\t2048\n1000\t0\n7\t12",
        ",0,1\n0,64,2048\n1,1000,0\n2,7,12",
        "Unnamed: 0,feature,0,1\n0,a,64,2048\n1,b,1000,0\n2,c,7,12",
        '"r0","r1"\n"a",64,2048\n"b",1000,0\n"c",7,12',
        "Sizes, week 3;;\nExported;2026;\n;;\nfeature;r0;r1\n"
        "a;64,0;2.048,0\n\nb;1.000,0;0,0\nc;7,0;12,0\n;;",
        "sep=;\n64;2.048\n1.000;0\n7;12",
        '64,"2,048"\n"1,000",0\n7,12',
        "64\t2\u00a0048\n1'000\t0\n7\t12",
        "64.000,2048.000\n1000.000,0.000\n7.000,12.000",
        "6.4e+01 2.048e+03\n1.0e+03 0.0e+00\n7.0e+00 1.2e+01",
        "# from the trainer\nname,rank 1,rank 0,Total\n"
        "a,2048,64,2112\nb,0,1000,1000\nc,12,7,19\nTotal,2060,1071,3131",
        "feature,r0,r1\n,-,-\na,64,2048\nb,1000,0\nc,7,12",
        "r0,r1,feature,remark\n64,2048,a,ok\n1000,0,b,ok\n7,12,c,ok",
        "rank,a,b,c\n0,64,1000,7\n1,2048,0,12",
        "Title\nRank,Batch Size,Feature\n1,2048,a\n0,64,a\n0,1000,b\n1,0,b\n0,7,c\n1,12.0,c",
        "feature,rank,batch_size\n10,0,7\n10,1,12\n1,0,64\n1,1,2048\n2,0,1000\n2,1,0",
        "[[64, 2048], [1000, 0], [7, 12.0]]",
        '{"batch_size_per_feature_per_rank": [[64, 2048], [1000, 0], [7, 12]]}',
    ],
)
def test_the_same_table_saved_other_ways(read, text):
    assert read(text).batch_sizes == MATRIX


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n64,32", "line 1, column 1: '0' could start the ranks' numbers"),
        ("0,64\n1,32\n2,16", "column 1: '0' could start an index"),
        ("0,0,5\n0,1,6\n1,0,7\n1,1,8", "could be feature and rank"),
        ("a,0,5\na,1,6", "feature a, rank 0 has different sizes in line 1"),
        ("1.000;2.000\n3.000;4.000", "line 1, column 1: '1.000' could be read in two ways"),
        ("5,1.024\n6,7", "line 1, column 2: '1.024' could be"),
        ("1,024,5\n2,048,6", "line 1, column 2: '024'"),
        ("a,b\n1,2\n3", "line 3, column 2: '' is empty"),
        ("r0,r1\n1,500,7\n5,300,9", "line 2 has 3 cells"),
        ("5,,2\n3,4,5", "line 1, column 2: '' is empty"),
        ("5,2\n3x,4", "line 2, column 1: '3x'"),
        ("NaN,2\nNaN,4", "line 1, column 1: 'NaN'"),
        ("#DIV/0!,2\n3,4", "line 1, column 1: '#DIV/0!'"),
        ("feature,rank0,rank1\na,,4\nb,,5", "line 2, column 2: '' is empty"),
        ("feature,rank0,rank1\na,-,4\nb,-,5", "line 2, column 2: '-'"),
        ("user,NA,NA\nitem,3,4", "line 1, column 2: 'NA'"),
        ("feature,batch_size,hash_size\na,64,1000000", "'hash_size'"),
        ("5,2.5", "line 1, column 2: '2.5' is not a whole"),
        ("5,-2", "line 1, column 2: '-2' is not a whole number"),
        ("name,rows,r0\na,100,5", "line 1, column 2: 'rows'"),
        ("name,r0,r1,total\na,1,2,4", "'total' .* does not agree"),
        ("feature,rank,batch_size\na,0,1\na,1,2\nb,0,3", "feature b, rank 1 has no size"),
        ("feature,rank,batch_size\na,0,1\na,0,2", "in line 2 .* and in line 3"),
        ("feature,rank,batch_size\na,0,1,024", "line 2 has 4 cells"),
        ("feature,rank,batch_size\na,0,1\na,999999999,1", "no sizes for rank 1"),
        ("only,words", "no row of numbers"),
        ("\n\n", "empty"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@given(
    st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(st.integers(1, 10**7), min_size=n, max_size=n), min_size=1)
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["{}", "{:.1f}", "{:,}"]),
    st.booleans(),
    st.booleans(),
)
def test_pandas_output_is_read_right_or_refused(read, matrix, separator, style, index, header):
    text = pd.DataFrame(matrix).map(style.format).to_csv(sep=separator, index=index, header=header)
    try:
        found = read(text).batch_sizes
    except UserError:
        assert not (index and header) or style == "{:,}"
    else:
        # One headerless line that starts with its index, 0, cannot be told from a zero cell.
        assert found == tuple(map(tuple, matrix)) or (len(matrix) == 1 and index and not header)


@given(st.text('0123456789,;.\t\n"- ar[]#', max_size=40))
def test_any_text_gives_a_matrix_or_one_error(read, text):
    try:
        assert min(map(min, read(text).batch_sizes)) >= 0
    except UserError as error:
        assert "sizes.csv" in str(error)


@pytest.mark.parametrize("name", ["用户", "€uro", "größe", "пользователь"])
def test_short_utf8_is_never_taken_for_another_encoding(tmp_path, name):
    (tmp_path / "t.csv").write_text(f"{name},7\n", "utf-8")
    assert read_size_table(tmp_path / "t.csv").feature_names == (name,)
