"""Tables of inputs and spectra in experiment files, as people and programs write them."""

import numpy as np
import pandas
import pytest
from helpers import run

import jaxdrift as jd
from jaxdrift._io.experiment import read
from jaxdrift._io.input_files import read_inputs

ROWS = [[0.5, 1500, -3], [1.2e-5, 2, 4], [7, 0, 0.25]]
BARE = "0.5,1500,-3\n1.2e-05,2,4\n7,0,0.25\n"
NAMED = "a,b,c\n" + BARE
GERMAN = NAMED.replace(",", ";").replace(".", ",")
FRAME = pandas.DataFrame(ROWS)
TABLE = np.random.default_rng(0).normal(size=(200, 30))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(tmp_path):
    def save_and_read(text, encoding="utf-8", **options):
        (path := tmp_path / "x.csv").write_text(text, encoding, newline="\r\n")
        return read_inputs(path, **options)

    return save_and_read


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        NAMED,
        GERMAN,
        GERMAN.replace("1500", "1.500"),
        NAMED.replace("1500", '"1,500"').replace("0.25", "25%").replace("-3", "−3"),
        NAMED.replace(",", "\t"),
        "# a b c\n" + BARE.replace(",", " "),
        NAMED.replace(",", ", ").replace("\n", ",\n\n") + ",,,\n",
        "sep=;\n" + GERMAN,
        "sep=,\n" + BARE,
        "My inputs,,\n,,\n" + NAMED,
        "My inputs\nby me\nfor a test\nExported;2026\n" + GERMAN,
        "The inputs of my second run\n" + NAMED.replace(",", " "),
        FRAME.to_csv(),
        FRAME.to_csv(index=False),
        FRAME.add_prefix("x").set_axis(["u", "v", "w"]).to_csv(),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_it_is_really_saved(table, text, encoding):
    np.testing.assert_array_equal(table(text, encoding), ROWS)


def test_labels_can_be_dropped_and_a_header_declared(table):
    labelled = FRAME.assign(label=["cat", "dog", ""]).to_csv(index=False)
    np.testing.assert_array_equal(table(labelled, drop="label"), ROWS)
    np.testing.assert_array_equal(table(BARE, header=True), ROWS[1:])
    assert table("0,1,2\n" + BARE, header=False).shape == (4, 3)


@pytest.mark.parametrize("above", ["", "sep=,\n", "Pets\n\n", "Pets,seen,in,May\nRows,3\n"])
@pytest.mark.parametrize("label", ["label", "LABEL"])
@pytest.mark.parametrize("frame", [FRAME, FRAME.add_prefix("x")])
def test_a_label_is_dropped_in_any_case_and_below_a_title(table, above, label, frame):
    text = frame.assign(**{label: ["cat", "big\ndog", ""]}).to_csv(index=False, lineterminator="\n")
    np.testing.assert_array_equal(table(above + text, drop=["label"]), ROWS)


def test_names_that_differ_by_case_alone_are_told_apart(table):
    text = "ab,AB,c\n" + BARE
    np.testing.assert_array_equal(table(text, drop="AB"), np.delete(ROWS, 1, axis=1))
    with pytest.raises(ValueError, match="each of drop must be one of 'ab', 'AB', 'c'"):
        table(text, drop="Ab")


def test_a_fault_below_a_label_of_two_lines_is_named_with_its_line(table):
    with pytest.raises(ValueError, match="line 5, column a: 'x' is no number"):
        table('a,label\n1,"big\ndog",\n\nx,cat\n', drop="label")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NAMED.replace(",2,", ",,"), "line 3, column b: the cell is empty"),
        (NAMED.replace(",0.25", ""), "line 4 has only 2 of 3 cells"),
        (NAMED.replace(",2,", ",n/a,"), "line 3, column b: 'n/a' is no number"),
        (NAMED.replace(",2,", ",1_0,"), "'1_0' is no number"),
        (NAMED.replace(",2,", ",inf,"), "line 3, column b: it is infinite"),
        (NAMED.replace(",2,", ",1e999,"), "line 3, column b: it is infinite"),
        (BARE.replace("1500", "NA"), "line 1, column 2: 'NA' is no number"),
        (BARE.replace("0.5", ""), "line 1, column 1: the cell is empty"),
        ("a,b\n1,2\n#DIV/0!,3\n4,5\n", "line 3, column a: '#DIV/0!' is no number"),
        ("# note\n1;2\n#N/A;3\n4;5\n", "line 3, column 1: '#N/A' is no number"),
        (NAMED.replace(".", ","), "line 2 has 4 cells and line 1 has 3"),
        ("a;b\n1.500;2\n3;4\n", "may be 1.5 or 1500"),
        ("400,402,404,406,408,410,412,414\n" + "3,1,4,1,5,9,2,6\n" * 2, "header = true"),
        (",900,850,810,700,600,500,400,300\n" + "0,3,1,4,1,5,9,2,6\n" * 2, "header = true"),
        ("Version;1.2\na;b;c\n1,500;2;3\n4;5;6\n", "line 3, column a: 1,500 may be 1.5 or 1500"),
        ("My inputs\n" + BARE, "line 2 has 3 cells and line 1 has 1.*put # before a title"),
        ("a\n0,5\n1,5\n", "line 2 has 2 cells and line 1 has 1"),
        ("My inputs\nNA,NA,NA\n" + BARE, "line 2 has 3 cells"),
        ("a,b,c\ncm,kg,s\n" + BARE, "line 2, column a: 'cm' is no number"),
        ("a,b\n1,True\n2,Maybe\n", "line 2, column b: 'True' is no number"),
        ("2019,2020,2021\n" + BARE, "header = true"),
        ("NA,NA,NA\n" + BARE, "line 1, column 1: 'NA' is no number"),
        ("a b c\n1 2 4\n1 3\n", "line 3 has 2 cells"),
        ("a,b\n", "no examples"),
        ("a,b\n1,2\n", "two or more examples"),
    ],
)
def test_a_fault_is_named_with_its_place(table, text, message):
    with pytest.raises(ValueError, match=message):
        table(text)


def experiment(tmp_path, spectrum):
    text = f'[model]\nkind = "scm"\neta = 1\nspectrum = {spectrum}\n[integrate]\nalphas = [1]\n'
    (path := tmp_path / "x.toml").write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{ variances = [3, 0.5], fractions = [1, 4] }", lambda: jd.Spectrum([3, 0.5], [1, 4])),
        ("{ exponent = 0.5, N = 99, source = 1 }", lambda: jd.Spectrum.power_law(0.5, 99, 1)),
        ('{ kind = "power_law", exponent = 0.5, N = 99 }', lambda: jd.Spectrum.power_law(0.5, 99)),
        ('{ file = "x.npy", bands = 4 }', lambda: jd.Spectrum.of(TABLE, 4)),
        ('{ data = { file = "x.csv", drop = "29" } }', lambda: jd.Spectrum.of(TABLE[:, :29])),
    ],
)
def test_a_file_names_every_kind_of_spectrum(tmp_path, text, expected):
    np.save("x.npy", TABLE)
    pandas.DataFrame(TABLE).to_csv("x.csv")
    found = read(experiment(tmp_path, text)).model.spectrum
    for ours, theirs in zip(found.shares(), expected().shares(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
def test_a_folder_belongs_to_the_table_of_its_spectrum(tmp_path):
    np.save("x.npy", TABLE)
    path = experiment(tmp_path, '{ file = "x.npy", bands = 2 }')
    assert run("run", path).exit_code == run("run", path).exit_code == 0
    np.save("x.npy", TABLE[1:])
    assert "another experiment" in run("run", path).stderr


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.save("x.npy", np.array([[{}, 1], [2, 3]]))
    with pytest.raises(ValueError, match=r"model\.spectrum\.data: x\.npy: .*Python objects"):
        read(experiment(tmp_path, '{ file = "x.npy" }'))
