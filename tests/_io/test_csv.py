"""Times and errors from a CSV file, as people and spreadsheets write it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdrift._io.error_curves import read_errors, read_times
from jaxdrift._io.spreadsheet import Sheet

LONG = "run,alpha,error\n0,0.5,0.4\n0,1500,0.25\n1,0.5,0.3\n1,1500,1.2e-05\n"
GERMAN = LONG.replace(",", ";").replace(".", ",")
ERRORS = [[0.4, 0.25], [0.3, 1.2e-5]]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8", newline="\n"):
        (path := tmp_path / "errors.csv").write_text(text, encoding, newline=newline)
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        GERMAN,
        GERMAN.replace("1500", "1.500"),
        GERMAN.replace("1500", "1\u00a0500,0"),
        LONG.replace("1500", '"1,500"').replace("0.25", "25%"),
        LONG.replace(",", "\t").replace(".", ","),
        LONG.replace(",", " "),
        LONG.replace(",", ", ").replace("\n", ",\n\n") + ",,,\n",
        "sep=;\nMy runs;;\nExported;2026\n\n" + GERMAN,
        "Error,α (examples/N),Run,note\n.25,1500,a,x\n.4,.5,a\n.3,.5,b\n1.2E-5,1500,b\n.4,.5,a\n",
        "alpha,run 1,run 2\n0.5,0.4,0.3\n1500,0.25,1.2e-5\n",
        ",alpha,error_1,error_2\n0,0.5,0.4,0.3\n1,1500,0.25,1.2e-5\n",
        "run,0.5,1500\n1,0.4,0.25\n2,0.3,1.2e-5\n",
    ],
)
def test_every_way_to_write_a_table_gives_the_same_numbers(text, saved):
    for options in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"):
        assert read_times(path := saved(text, *options)).tolist() == [0.5, 1500]
        assert read_errors(path).to_numpy(float).tolist() == ERRORS


def test_a_code_page_is_named(saved):
    path = saved("Läufe\n" + GERMAN.replace("1500", "1\u00a0500"), "cp1252")
    assert read_times(path, encoding="cp1252").tolist() == [0.5, 1500]
    assert read_errors(path, encoding="cp1252").to_numpy(float).tolist() == ERRORS
    with pytest.raises(ValueError, match="line 1 is not written in utf-8"):
        read_errors(path)


def test_a_bare_matrix_a_chosen_column_and_gaps(saved):
    np.savetxt(path := saved(""), ERRORS, header="my runs")
    np.testing.assert_array_equal(read_errors(path), ERRORS)
    assert read_times(saved("1\n2.5\n")).tolist() == [1, 2.5]
    assert read_errors(saved("alpha,train,test\n1,2,3"), "Test").to_numpy().tolist() == [[3]]
    gaps = read_errors(saved(LONG.replace("0.25", ""))).isna()
    assert gaps.to_numpy().tolist() == [[False, True], [False, False]]


def test_short_and_empty_rows_of_any_number(saved):
    for count in range(1, 40):
        rows = [f"{time},1\n\n" for time in range(count)]
        errors = read_errors(saved("alpha,1,2,3,4,5,6,7\n" + "".join(rows)))
        assert errors.count(axis=1).tolist() == [count] + [0] * 6


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(".,"))
def test_a_number_is_read_exactly(tmp_path_factory, value, mark):
    path = tmp_path_factory.getbasetemp() / "number.csv"
    path.write_text(f"0.5;{value!r}".replace(".", mark))
    sheet = Sheet(path)
    sheet.begin_at(0)
    for as_text in [], [1]:  # converted by pandas, and cell by cell
        assert sheet.numbers(sheet.rows(False, as_text)[1], "x").tolist() == [value]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("alpha,error\n", "no rows"),
        ("time,cost\n1,2", "no header with the columns alpha and error; line 1"),
        (LONG.replace("0.25", "#DIV/0!"), "line 3, column error: '#DIV/0!' is no number"),
        (LONG.replace("0.25", "NaN"), "line 3, column error: 'NaN' is no number"),
        (LONG.replace("0,1500", "0,"), "line 3, column alpha: the cell is empty"),
        (LONG.replace(".", ","), "line 2 has 5 cells and line 1 has 3"),
        ("alpha;error\n1.500;1", "may be 1.5 or 1500"),
        ("alpha;error\n0,5;1.2.2026", "line 2, column error: '1.2.2026' is no number"),
        ("alpha,error\n10²,0.1", "line 2, column alpha: '10²' is no number"),
        ("alpha,error\n1,inf", "line 2, column error: it is infinite"),
        ("run,1,2\na,0.5,0.4\nb,0.3,x", "line 3, column 2: 'x' is no number"),
        ("alpha,error\n1,0.2\n1,0.3", "line 3 gives a second error for α = 1"),
        ("alpha,error,error\n1,2,3", "two columns named error"),
        ("alpha,mean,std\n1,2,3", "say which of mean, std"),
        ("run,alpha,error,status\n0,1,0.2,0\n1,1,,1", "line 3 has the status 1"),
    ],
)
def test_a_table_that_is_unclear_is_refused_by_its_line(text, message, saved):
    with pytest.raises(ValueError, match=message):
        read_errors(saved(text))


def test_times_of_another_name_stay_beside_their_errors(saved):
    path = saved("t,loss\n3,0.1\n1,0.4\n2,0.2\n")
    pairs = zip(read_times(path, "t"), read_errors(path, "loss")[0], strict=True)
    assert dict(pairs) == {3: 0.1, 1: 0.4, 2: 0.2}
