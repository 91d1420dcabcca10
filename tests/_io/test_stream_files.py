"""A stream's files: words and gaps, ARFF, archives, and targets in a file of their own."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pytest

from jaxdrift._io import spreadsheet
from jaxdrift._io.input_files import read_inputs
from jaxdrift._io.target_files import TargetFile

CSV = """größe cm,town,open,label
1.5,"St John's, NL",True,up
,Köln,FALSE,down
4.5,,true,up
0,Köln,False,up
"""
ARFF = r"""% A comment, with 'quotes
@RELATION 'generators.Towns -a 3'

@attribute 'größe cm' INTEGER
@attribute	town {Köln, 'St John\'s, NL',}
@ATTRIBUTE "open" string
@attribute label {up,down}

@data
1.5,'St John\'s, NL',True,up,
% between the rows
?, "Köln" ,'FALSE',down % and after one
4.5,?,true,up

{2 False}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text):
    Path(name).write_text(text, "utf-8", newline="\r\n")
    return Path(name)


def packed(name, text):
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(text.encode()))
    else:
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data/inner.arff" if "@data" in text else name, text)
            archive.writestr("__MACOSX/data/._inner", "x")
    return Path(name)


@pytest.mark.parametrize(
    ("write", "name", "text"),
    [
        (save, "x.csv", CSV),
        (save, "x.csv", CSV.replace("\n,", "\nNA,").replace(",,", ",?,")),
        (save, "x.ARFF", ARFF),
        (packed, "x.csv.gz", CSV),
        (packed, "x.arff.gz", ARFF),
        (packed, "x.csv.zip", CSV),
        (packed, "x.zip", ARFF),
    ],
)
def test_every_format_gives_the_same_stream(write, name, text):
    X, y, *_ = read_inputs(write(name, text), target="label")
    assert list(X) == ["größe cm", "town", "open"]
    np.testing.assert_array_equal(X["größe cm"], [1.5, np.nan, 4.5, 0])
    assert X.town.astype(object).fillna("").tolist() == ["St John's, NL", "Köln", "", "Köln"]
    assert X.open.tolist() == [True, False, True, False]
    assert y.tolist() == ["up", "down", "up", "up"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4.5,?,true,up", "4.5,Bonn,true,up", "line 13, column town: 'Bonn' is none of its"),
        ("4.5,?,true,up", "4.5,?,up", "line 13 must have 4 values"),
        ("4.5,?,true,up", "4.5,?,true,up,{2}", "no weight"),
        ("4.5,?,true,up", '4.5,?,"true,up', "quotes that close"),
        ("{2 False}", "{4 1}", "no attribute with the index 4"),
        ("string", "relational", "line 6: the type of 'open'"),
        ("@data", "", "line 10 must be like @attribute"),
    ],
)
def test_a_fault_in_an_arff_file_is_named_with_its_line(old, new, message):
    with pytest.raises(ValueError, match=message):
        read_inputs(save("x.arff", ARFF.replace(old, new)), target="label")


@pytest.mark.parametrize("name", ["x.csv.gz", "x.zip"])
def test_an_archive_is_refused_if_it_is_damaged_or_unpacks_to_too_much(name, monkeypatch):
    path = packed(name, CSV + CSV.partition("\n")[2] * 20_000)
    monkeypatch.setattr(spreadsheet, "MOST_BYTES", 2**20)
    with pytest.raises(ValueError, match="at most 1 MiB when it is unpacked"):
        read_inputs(path, target="label")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="cannot be unpacked"):
        read_inputs(path, target="label")


def test_without_a_header_columns_have_numbers_and_words_are_no_header():
    X, y, *_ = read_inputs(save("x.csv", "7,1,x\n8,2,y\n"), target=3, drop=[1], categories=2)
    assert (X["2"].tolist(), y.tolist(), list(X)) == (["1", "2"], ["x", "y"], ["2"])
    X, y, *_ = read_inputs(save("x.csv", "p;x;s\ne;x;y\np;b;s\n"), target=1)
    assert y.tolist() == ["p", "e", "p"]


def test_a_table_of_numbers_may_hold_what_get_dummies_writes():
    pandas.get_dummies(pandas.DataFrame({"a": [2, 3], "b": ["x", "y"]})).to_csv("x.csv")
    np.testing.assert_array_equal(read_inputs(Path("x.csv")), [[2, 1, 0], [3, 0, 1]])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1\n0\n1\n", {}, [1, 0, 1]),
        ("label\n1\n0\n1\n", {}, [1, 0, 1]),
        ("class 1\nclass 2\nclass 1\n", {}, ["class 1", "class 2", "class 1"]),
        (",0\n0,a\n1,b\n2,a\n", {}, ["a", "b", "a"]),
        ("sep=;\n0,5\n1,5\n2\n", {}, [0.5, 1.5, 2]),
        ("id,y\n7,a\n8,b\n9,a\n", {"column": "y"}, ["a", "b", "a"]),
        ("b\na\na\n", {"header": False}, ["b", "a", "a"]),
        ("label\na\na\n", {}, "may be a header"),
        ("1\n0\n", {}, "y.csv: it has 2 targets for 3 rows"),
        ("0\n1\n0\n1\n", {}, "4 targets for 3 rows"),
        ("0,5\n1,5\n2,5\n", {}, "line 1 has 2 cells"),
    ],
)
def test_targets_come_from_a_second_file(text, options, expected):
    inputs, target = save("x.csv", "1,2\n3,4\n5,6\n"), TargetFile(save("y.csv", text), **options)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            read_inputs(inputs, target=target)
    else:
        X, y, *_ = read_inputs(inputs, target=target)
        assert (X.shape, y.tolist()) == ((3, 2), expected)


@pytest.mark.parametrize(
    "rows", ["#1 Store,2,b,x\nB,3,a,x\n", '#1,2,b,"x, y"\nB,3,a,x\n', "#1,2,b,\n#2,3,a,\n"]
)
def test_a_row_that_begins_with_a_hash_is_never_lost(rows):
    with pytest.raises(ValueError, match="line 2 may be a comment, or a row"):
        read_inputs(save("x.csv", "shop,x,y,note\n" + rows), target="y")
    X, *_ = read_inputs(save("x.csv", 'shop,x,y\n# new, too\n"#1",2,b\n'), target="y")
    assert X.shop.tolist() == ["#1"]


def test_a_line_break_in_a_cell_stays_as_it_is():
    X, y, *_ = read_inputs(save("x.csv", 'a,y\n"up\n town","b\nc"\nx,d\n'), target="y")
    assert (X.a.tolist(), y.tolist()) == (["up\n town", "x"], ["b\nc", "d"])


@pytest.mark.parametrize("text", ["x,tags,y\n1,a;b,u\n2,b;c,v\n", '1,"a;b",u\n2,"b;c",v\n'])
def test_semicolons_in_the_cells_of_a_file_with_commas_are_text(text):
    X, *_ = read_inputs(save("x.csv", text), target=3)
    assert X.to_numpy().tolist() == [[1, "a;b"], [2, "b;c"]]


def test_an_empty_last_cell_is_a_gap_and_a_missing_cell_is_refused():
    X, *_ = read_inputs(save("x.csv", 'u,1,\nv,2,3\n"u\nv",4,\n'), target=1)
    np.testing.assert_array_equal(X, [[1, np.nan], [2, 3], [4, np.nan]])
    for rows, line in ("v,3\nu,1,2\n", 2), ("u,1,2\nv,3\n", 3):
        with pytest.raises(ValueError, match=f"line {line} has only 2 of 3 cells"):
            read_inputs(save("x.csv", "y,a,b\n" + rows), target="y")


def test_the_declared_values_of_an_arff_file_are_its_labels():
    head = "@attribute a real\n@attribute y {'5 %',NA} % once {0,1}\n@data\n"
    assert read_inputs(save("x.arff", head + "1,NA\n2,'5 %'\n"), target="y").y.tolist() == [
        "NA",
        "5 %",
    ]


def test_a_stream_needs_an_input():
    with pytest.raises(ValueError, match="no column of inputs"):
        read_inputs(save("x.csv", "day,y\n1,a\n2,b\n"), target="y", drop="day")
