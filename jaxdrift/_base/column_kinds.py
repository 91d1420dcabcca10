"""Tells what one column of a user's table holds, or why no learner can use it."""

import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas
from pandas.api.types import infer_dtype

from .encoding import Kind, is_too_varied
from .input_table import row_name
from .label_types import label_places, list_labels, python_label

# pandas's names for what a column of Python's objects holds.
_NUMBERS = "floating", "integer", "mixed-integer-float", "decimal"
_DATES = "datetime64", "datetime", "date", "period", "time", "timedelta64", "timedelta"
_SAMPLE = 20  # different words, which show whether they are dates
# A date has a year and a further part, or three parts. So "May" and the ages "10-19" are none.
_DATE_LIKE = re.compile(r"(?=.*\d)(\w+\W+\w+\W+\w.*|\d{4}\W+\w+|\w+\W+\d{4})")


class Unusable(ValueError):
    """Its text goes on from a column's name. `may_be_categories` if the user could declare that."""

    def __init__(self, cause: str, may_be_categories: bool = False) -> None:
        super().__init__(cause)
        self.may_be_categories = may_be_categories


class Content(NamedTuple):
    kind: Kind
    # Numbers with NaN for a gap; or else each cell's index among the `distinct`, with −1 for a gap.
    values: np.ndarray
    distinct: tuple[Hashable, ...] = ()  # in the order of their first rows


def read_column(
    column: pandas.Series, known: Kind, categories: tuple[Hashable, ...], learns: bool
) -> Content:
    """The column's content. Earlier rows have shown it to be of the `known` kind, with those
    categories, or else it is "empty". Its new categories are limited in number if the encoding
    `learns` them. Raises `Unusable`.
    """
    is_declared = isinstance(column.dtype, pandas.CategoricalDtype)
    if known == "number" or (known == "empty" and not is_declared):
        values = column.astype(object) if is_declared else column
        if infer_dtype(values) in _NUMBERS or (known == "number" and column.dtype.kind == "b"):
            return Content("number", _as_floats(values))
    content = _factorize(column)
    if not content.distinct:
        if known in ("number", "empty"):
            return Content(known, np.full(len(column), np.nan))
        return content._replace(kind=known)
    if known == "number":
        return Content("number", _as_numbers(column, content))
    are_truths = [isinstance(x, bool) for x in content.distinct]
    if known == "boolean" or (known == "empty" and all(are_truths)):
        if others := [x for x in content.distinct if x not in (0, 1)]:
            raise Unusable(f"has held True and False, and now holds {list_labels(others)}")
        return content._replace(kind="boolean")
    are_new = np.ones(len(content.distinct), bool)
    if categories:
        are_new = label_places(categories, content.distinct) < 0
    if known == "category":
        if are_new.any():
            _check_same_type(content.distinct, categories)
    elif not is_declared:
        _check_words(column, content)
    # A short later piece may well have as many categories as rows.
    filled = np.inf if known == "category" else int(np.count_nonzero(content.values >= 0))
    count = len(categories) + int(are_new.sum())
    if learns and not is_declared and are_new.any() and is_too_varied(count, filled):
        where = "so far" if known == "category" else f"in {len(column):,} rows"
        raise Unusable(
            f"has {count:,} different values {where}, as an identifier or free text has",
            may_be_categories=True,
        )
    return content


def _as_floats(column: pandas.Series) -> np.ndarray:
    return column.to_numpy(float, na_value=np.nan)


def _factorize(column: pandas.Series) -> Content:
    """The column as categories. A blank word is a gap."""
    try:
        codes, found = pandas.factorize(column)
    except TypeError:
        raise Unusable("holds lists or other objects that are no single values") from None
    distinct = list(map(python_label, pandas.Index(found, tupleize_cols=False).tolist()))
    is_kept = np.array([not isinstance(x, str) or bool(x.strip()) for x in distinct], bool)
    renumbered = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1).astype(np.int32)
    kept = tuple(x for x, keeps in zip(distinct, is_kept, strict=True) if keeps)
    return Content("category", renumbered[codes], kept)


def _as_numbers(column: pandas.Series, content: Content) -> np.ndarray:
    """The numbers of a column that must hold nothing else."""
    if infer_dtype(content.distinct) not in (*_NUMBERS, "boolean"):
        raise Unusable(_stray_word(column, content))
    return np.append(np.array(content.distinct, float), np.nan)[content.values]


def _are_numbers(values: tuple[Hashable, ...]) -> np.ndarray:
    """For each value, whether it is a number or spells one."""
    texts = pandas.Series(list(map(str, values)), dtype=object)
    return np.asarray(pandas.notna(pandas.to_numeric(texts, errors="coerce")))


def _stray_word(column: pandas.Series, content: Content) -> str:
    if (are_numbers := _are_numbers(content.distinct)).all():
        return f"holds numbers as text, such as {content.distinct[0]!r:.40}"
    index = int(are_numbers.argmin())
    row = row_name(column, int(np.argmax(content.values == index)))
    return f"holds numbers, but {row} has {content.distinct[index]!r:.40}"


def _check_words(column: pandas.Series, content: Content) -> None:
    """Raises if the values are dates, or mostly numbers."""
    distinct = content.distinct
    if infer_dtype(distinct) in _DATES or _spell_dates(distinct[:_SAMPLE]):
        raise Unusable(f"holds dates or times, such as {str(distinct[0])!r:.40}")
    if infer_dtype(distinct) == "complex":
        raise Unusable("holds complex numbers")
    are_numbers, codes = _are_numbers(content.distinct), content.values
    if max(are_numbers.mean(), are_numbers[codes[codes >= 0]].mean()) > 1 / 2:
        raise Unusable(_stray_word(column, content), may_be_categories=True)


def _spell_dates(values: tuple[Hashable, ...]) -> bool:
    words = [x for x, is_number in zip(values, _are_numbers(values), strict=True) if not is_number]
    texts = [x for x in words if isinstance(x, str) and _DATE_LIKE.fullmatch(x.strip())]
    dates = pandas.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    return 2 * int(dates.notna().sum()) > len(values)


def _check_same_type(distinct: tuple[Hashable, ...], categories: tuple[Hashable, ...]) -> None:
    """A piece whose words all spell numbers may have been read as numbers, and the reverse."""
    kinds = [infer_dtype(values) for values in (distinct, categories)]
    if "string" in kinds and set(kinds) & {*_NUMBERS, "boolean"}:
        raise Unusable(
            f"has held categories such as {categories[0]!r:.40}, and now holds values of another "
            f"type, such as {distinct[0]!r:.40}; read it with the same dtype"
        )
