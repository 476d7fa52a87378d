import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from model_store.common.errors import UserError
from model_store.recipe import Recipe
from training.readers import read_batches
from training.readers.reading import Reading

CLEAN = "click,item,price\n1,café,9.5\n0,b,12\n0,c,\n"


ROWS = [("1", "café", "9.5"), ("0", "b", "12"), ("0", "c", "")]


def read(tmp_path, content, encoding="utf-8", names=("click", "item", "price")):
    path = tmp_path / "log"
    path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    batches = read_batches([path], Reading(Recipe(encoding=encoding)))
    return [
        row
        for batch in batches
        for row in zip(*(batch.column(n).to_pylist() for n in names), strict=True)
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
        "Clicks in May\n\n" + CLEAN,
        "Clicks in May,,\nExported by ops,,\n,,\n" + CLEAN,
        "Clicks, May\n" + CLEAN,
        CLEAN.replace("click,item,price", " CLICK , Item,PRICE"),
        CLEAN.replace("\n", ",\n"),
        'price,item,click,note\n9.5,café,1,"two\nlines"\n12,b,0,\n,c,0,\n',
        'note,click,item,price\n"a \\"b\\", c",1,café,9.5\n,0,b,12\n,0,c,\n',
        '"click"\t"item"\t"price"\n"1"\t1\t"café"\t9.5\n"2"\t0\t"b"\t12\n"3"\t0\t"c"\t\n',
        '# Clicks in May\n\n{"click":1,"item":"café","price":9.5}\n'
        '{"click":0,"item":"b","price":12}\n{"click":0,"item":"c","price":NaN}',
        gzip.compress(CLEAN.encode(), mtime=0),
        pa.compress(CLEAN.encode(), "zstd", asbytes=True),
        '{"click":1,"item":"café","price":9.5}\n\n{"Click":0,"price":12,"item":"b"}\r\n{"click":0,"item":"c","price":null}',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "windows-1252"])
def test_other_encodings_are_named_or_refused(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding) == ROWS
    with pytest.raises(UserError, match="--encoding"):
        read(tmp_path, CLEAN.encode(encoding))


def test_dots_part_thousands_only_beside_decimal_commas(tmp_path):
    assert read(tmp_path, "click;item;price\n1;6.203;1.234,5\n") == [("1", "6203", "1234.5")]
    assert read(tmp_path, "click;item;price\n1;9,5,1;0.234\n") == [("1", "9,5,1", "0.234")]


def test_compressed_parquet(tmp_path):
    pq.write_table(
        pa.table({"click": [1], "item": pa.array(["a"]).dictionary_encode(), "price": [None]}),
        tmp_path / "p",
    )
    assert read(tmp_path, gzip.compress((tmp_path / "p").read_bytes())) == [("1", "a", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("click,item,price\n", "no rows"),
        (CLEAN + "\n1,d\n", "line 6: 2 values, but the header has 3"),
        (CLEAN + '1,d,"3\n0,e,4\n0,f,5\n', "line 5: a quote opens"),
        ("1,a,9.5\n0,b,12\n", "looks like data"),
        ("click,item,Item\n1,a,b\n", "two columns named"),
        ('{"click":1}\n{"click":\n', "line 2"),
        ('[{"click":1}, 2]', "item 2 is not an object"),
        (gzip.compress(CLEAN.encode() * 1000, mtime=0)[:-40], "cannot be read"),
        (b"PK\x03\x04workbook", "save it as CSV"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_unusable_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_criteo_needs_no_header(tmp_path):
    row = "\t".join(["1", *["-2", ""] * 6, "7", *["68fd1e64", ""] * 13]) + "\n"
    assert read(tmp_path, row * 2, names=("label", "I13", "C25")) == [("1", "7", "68fd1e64")] * 2


def test_libffm_and_libsvm(tmp_path):
    assert read(tmp_path, "1 0:5:1 1:9:1\n0 1:8:1\n", names=("label", "f0", "f1")) == [
        ("1", "5", "9"),
        ("0", None, "8"),
    ]
    assert read(tmp_path, "-1 4:1 9:1\n+1 5:1 8:1\n" * 2, names=("label", "f1"))[:2] == [
        ("-1", "9"),
        ("+1", "8"),
    ]
    assert read(tmp_path, "1 4:0.5 9:1\n" + "0 5:1\n" * 20, names=("features",))[:2] == [
        ("\x1e4:0.5\x1f9",),
        ("5",),
    ]


def test_lines_are_counted_across_blocks_and_quoted_breaks(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('title\na,b\n1,"x\ny"\n\n' + f"0,{'z' * 50}\n" * 100_000)
    *_, last = batches = list(read_batches([path]))
    assert len(batches) > 1
    assert last.place(len(last) - 1) == "line 100005"
