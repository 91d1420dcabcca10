"""Converts one column of a file's cells to numbers, to a stream's inputs or to its targets."""

import numpy as np
import pandas

from .spreadsheet import NumberReader, is_number

# How R, spreadsheets and the UCI repository write a missing value.
_GAPS = "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"
# Among words, NA may be North America or Namibia.
_GAPS_AMONG_WORDS = _GAPS[1:]
_TRUTHS = {"true": True, "false": False}
EXACT_INTEGERS = 2**53  # below this size, float64 holds every whole number


def as_numbers(reader: NumberReader, cells: pandas.Series, name: str) -> np.ndarray:
    """A column without gaps as floats. True and False are 1 and 0."""
    if cells.dtype.kind == "M":
        raise ValueError(f"column {name} holds dates; drop it")
    if cells.dtype.kind not in "iuf" and _are_truths(cells):
        cells = _as_truths(cells).astype(float)
    return reader.numbers(cells, name)


def as_inputs(
    reader: NumberReader, cells: pandas.Series, name: str, are_categories: bool
) -> pandas.Series:
    """A column of a stream as numbers, booleans or words, with NaN in its gaps.

    Numbers with stray words stay mixed, for `replay` to refuse along with the other faults.
    """
    if cells.dtype.kind in "iuf":
        return pandas.Series(reader.numbers(cells, name, gaps=True), cells.index)
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pandas.CategoricalDtype):
        return cells
    words, filled = cells.where(~cells.isin(_GAPS_AMONG_WORDS)), cells.where(~cells.isin(_GAPS))
    if are_categories:
        return words.astype("category")
    if _are_truths(filled):
        return _as_truths(filled)
    is_numeric = filled.isin([text for text in filled.dropna().unique() if is_number(text)])
    is_stray = filled.notna() & ~is_numeric
    if is_stray.any() and 2 * is_numeric.sum() <= words.count():
        return words
    numbers = pandas.Series(reader.numbers(filled.where(is_numeric), name, gaps=True), cells.index)
    return numbers.astype(object).mask(is_stray, filled) if is_stray.any() else numbers


def as_targets(
    reader: NumberReader, cells: pandas.Series
) -> tuple[pandas.Series, pandas.Series | None]:
    """Truth values, numbers if most cells are numbers, or words; and any numbers as they are
    spelled. Whole numbers stay whole.
    """
    if cells.dtype.kind == "M":
        return cells, None
    # A value that an ARFF file declares is a label, however it is spelled.
    marks = () if isinstance(cells.dtype, pandas.CategoricalDtype) else _GAPS
    name, cells = str(cells.name), cells.astype(object)
    texts = cells.drop_duplicates()
    if len(gaps := texts.loc[texts.isin(marks) | texts.isna()]):
        line, text = gaps.index[0], gaps.iloc[0]
        cause = f"{text!r} marks a gap" if isinstance(text, str) else "the cell is empty"
        remedy = "spell the label otherwise" if isinstance(text, str) else "fill it in"
        raise ValueError(
            f"line {line}, column {name}: {cause}, and every row needs its target. Delete the row, "
            f"or {remedy}"
        )
    if _are_truths(texts):
        return _as_truths(cells).astype(bool), None
    if 2 * cells.isin([text for text in texts if is_number(text)]).sum() <= len(cells):
        return cells, None
    numbers = pandas.Series(reader.numbers(cells, name), cells.index, name=name)
    is_whole = (numbers % 1 == 0).all() and abs(numbers).max() < EXACT_INTEGERS
    return numbers.astype(int if is_whole else float), cells


def _are_truths(cells: pandas.Series) -> bool:
    texts = cells.dropna().unique()
    return len(texts) > 0 and all(text.lower() in _TRUTHS for text in texts)


def _as_truths(cells: pandas.Series) -> pandas.Series:
    truths = {text: _TRUTHS[text.lower()] for text in cells.dropna().unique()}
    return cells.astype(object).map(truths)
