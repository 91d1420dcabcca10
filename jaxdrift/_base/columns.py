"""Reads a stream's table as people have it, with words, booleans and gaps, into numbers."""

import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .checks import is_traced
from .encoding import ROUNDING, Encoding, Kind
from .input_table import Cells, TableNote, as_cells, place_of_cell, shape_of
from .label_types import label_places
from .stream_table import StreamTable

if TYPE_CHECKING:
    import pandas

    from .column_kinds import Content, Unusable


class Encoded(NamedTuple):
    table: StreamTable | Array  # JAX's array if it is traced
    encoding: Encoding


def encode_table(
    name: str, X: object, names: Sequence[str] | None, earlier: Encoding, learns: bool = True
) -> Encoded:
    """The table X, and the `earlier` encoding with what X adds to it. Raises for a bad column.

    Unless the encoding `learns`, it stays as it is, and a new category counts as a gap.
    """
    if is_traced(X):
        return _encode_traced(name, jnp.asarray(X), earlier)
    cells = as_cells(X, name)
    if isinstance(cells, np.ma.MaskedArray):
        cells = np.where(np.ma.getmaskarray(cells), np.nan, cells.data.astype(_wide(cells.dtype)))
    dtypes = [cells.dtype] * earlier.N if isinstance(cells, np.ndarray) else _dtypes(cells)
    kinds = list(map(_kind_by_dtype, dtypes, earlier.kinds))
    rounding = list(map(max, earlier.rounding, map(_rounding_of, dtypes)))
    contents = {}
    if unknown := [j for j, kind in enumerate(kinds) if kind is None]:
        cells, contents = _read_columns(name, cells, names, unknown, earlier, learns)
    gaps = _count_gaps(name, cells)
    has_gaps = bool(gaps.any())
    for j, content in contents.items():
        kinds[j] = content.kind
        if content.kind in ("boolean", "category"):
            gaps[j] = np.count_nonzero(content.values < 0)

    encoding = earlier
    if learns:
        is_empty = (gaps == len(cells)) & (np.array(earlier.kinds) == "empty")
        encoding = earlier._replace(
            kinds=tuple(np.where(is_empty, "empty", np.array(kinds)).tolist()),
            rounding=tuple(rounding),
            gaps=tuple((gaps + earlier.gaps).tolist()),
            categories=earlier.categories + _new_categories(contents, earlier),
        )
    elif "empty" in earlier.kinds:  # of which the learner knows nothing
        unused = [j for j, kind in enumerate(earlier.kinds) if kind == "empty"]
        cells = _with_columns(cells, dict.fromkeys(unused, np.zeros(len(cells), np.int8)))
    indicators = _indicator_places(contents, encoding)
    return Encoded(StreamTable(cells, indicators, encoding.width - encoding.N, has_gaps), encoding)


def _encode_traced(name: str, X: Array, earlier: Encoding) -> Encoded:
    if earlier.categories:
        raise TypeError(f"{name} cannot be traced by jit, vmap or grad, since it has categories")
    found = "boolean" if X.dtype == bool else "number"
    kinds = tuple(found if kind == "empty" else kind for kind in earlier.kinds)
    rounding = tuple(max(x, _rounding_of(X.dtype)) for x in earlier.rounding)
    return Encoded(X.astype(float), earlier._replace(kinds=kinds, rounding=rounding))


def _dtypes(table: "pandas.DataFrame | pandas.Series") -> list[object]:
    return list(np.array(table.dtypes, object).flat)


def _wide(dtype: np.dtype) -> np.dtype:
    """A dtype that holds the same values, and NaN."""
    return np.result_type(dtype, np.float32) if dtype.kind in "iuf" else np.dtype(object)


def _kind_by_dtype(dtype: object, known: Kind) -> Kind | None:
    """A column's kind, if its dtype tells that, and NumPy can read the column as it is."""
    letter = dtype.kind if isinstance(dtype, np.dtype) else None
    if letter == "b" and known in ("empty", "boolean"):
        return "boolean"
    return "number" if letter in ("b", "i", "u", "f") and known in ("empty", "number") else None


def _rounding_of(dtype: object) -> float:
    is_float = getattr(dtype, "kind", None) == "f"
    return ROUNDING[min(getattr(dtype, "itemsize", 8), 8) if is_float else 8]


def _read_columns(
    name: str,
    cells: Cells,
    names: Sequence[str] | None,
    indices: list[int],
    earlier: Encoding,
    learns: bool,
) -> "tuple[pandas.DataFrame, dict[int, Content]]":
    """The cells with plain numbers in these columns, and what each of those has held."""
    import pandas

    from .column_kinds import Unusable, read_column

    frame = cells
    if not isinstance(frame, pandas.DataFrame):
        frame = pandas.DataFrame(cells, columns=None if names is None else pandas.Index(names))
    contents, faults = {}, {}
    for j in indices:
        try:
            known = earlier.kinds[j], earlier.categories_of(j)
            contents[j] = read_column(frame.iloc[:, j], *known, learns)
        except Unusable as fault:
            faults[frame.columns.tolist()[j]] = fault
    if faults:
        raise ValueError(_refusal(name, frame, faults, is_first=set(earlier.kinds) == {"empty"}))
    return _with_columns(frame, {j: _own_column(x) for j, x in contents.items()}), contents


def _own_column(content: "Content") -> np.ndarray:
    """The numbers that stand in the column's own place, before any indicator is set."""
    if content.kind == "category":
        return np.zeros(len(content.values), np.int8)
    if content.kind == "boolean":
        return np.array([*content.distinct, False], bool)[content.values]
    return content.values


def _with_columns(cells: Cells, columns: dict[int, np.ndarray]) -> "pandas.DataFrame":
    """The table with these columns in place of its own. The others are not copied."""
    import pandas

    frame = cells if isinstance(cells, pandas.DataFrame) else pandas.DataFrame(cells, copy=False)
    every = {j: frame.iloc[:, j].to_numpy() for j in range(frame.shape[1]) if j not in columns}
    joined = pandas.DataFrame(dict(sorted((every | columns).items())), frame.index, copy=False)
    joined.columns = frame.columns
    return joined


def _refusal(
    name: str, frame: "pandas.DataFrame", faults: "dict[Hashable, Unusable]", is_first: bool
) -> str:
    """One message for all the columns that cannot be used. A file's reader notes in the table's
    `attrs` what it was told to drop, so that the remedy is in the terms of the file.
    """
    causes = "; ".join(f"column {column!r} {fault}" for column, fault in faults.items())
    message = f"{name} cannot be used as it is: {causes}."
    if not is_first:
        return message
    wordy = [column for column, fault in faults.items() if fault.may_be_categories]
    if "drop" in frame.attrs:
        lists = [*frame.attrs["drop"], *faults], [*frame.attrs["categories"], *wordy]
        dropped, declared = (json.dumps(x, ensure_ascii=False) for x in lists)
        drop, declare = f"drop = {dropped}", f"categories = {declared}"
    else:
        drop = f"{name}.drop(columns={list(faults)})"
        declare = f"{name}.astype({dict.fromkeys(wordy, 'category')})"
    message += f" Mend the cells, or leave these columns out with {drop}"
    return f"{message}. If each value is meant as a category, write {declare}" if wordy else message


def _count_gaps(name: str, cells: Cells) -> np.ndarray:
    """Each column's number of NaN. Raises for an infinite cell."""
    gaps = np.zeros(cells.shape[1], int)
    for span, chunk in StreamTable(cells).chunks():
        with np.errstate(all="ignore"):  # no check is faster than one sum of all the squares
            if np.isfinite(np.vdot(flat := chunk.ravel("K"), flat)):
                continue
        if (is_infinite := np.isinf(chunk)).any():
            i, j = np.argwhere(is_infinite)[0].tolist()
            place = place_of_cell(cells, span.start + i, j)
            raise ValueError(f"{name} must have finite numbers or gaps, but {place} is infinite")
        gaps += np.count_nonzero(np.isnan(chunk), axis=0)
    return gaps


def _new_categories(
    contents: "dict[int, Content]", earlier: Encoding
) -> tuple[tuple[int, Hashable], ...]:
    """The categories that the encoding lacks, in the order of their first rows."""
    found = []
    for j, (kind, codes, distinct) in contents.items():
        if kind == "category":
            # The codes count up as new values come, so a first row has a new highest code.
            first_rows = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(distinct)))
            is_new = label_places(earlier.categories_of(j), distinct) < 0
            found += [(first_rows[i], j, distinct[i]) for i in np.flatnonzero(is_new)]
    return tuple((j, category) for _, j, category in sorted(found, key=lambda each: each[:2]))


def _indicator_places(contents: "dict[int, Content]", encoding: Encoding) -> np.ndarray | None:
    """`StreamTable.indicators`."""
    places, owners = encoding.places(), np.array([j for j, _ in encoding.categories])
    indicators = []
    for j, (_, codes, distinct) in contents.items():
        if encoding.kinds[j] == "category":
            # Each table has a last entry −1, which the index −1 picks: no category, no indicator.
            known = np.append(label_places(encoding.categories_of(j), distinct), -1)
            indicators.append(np.append(places[owners == j], -1).astype(np.int32)[known][codes])
    return np.stack(indicators, axis=1) if indicators else None


def _number_words(column: "pandas.Series", note: Callable[[bytes], None]) -> np.ndarray:
    """Each cell's index among the column's different values, which are given to `note`."""
    import pandas

    codes, words = pandas.factorize(column.astype(str).where(column.notna()))
    note(json.dumps(list(words)).encode())
    return codes


def note_of_stream(X: object) -> TableNote:
    """What a sweep or an experiment records of a stream's table."""
    import pandas

    cells, digest = as_cells(X, "X"), hashlib.sha256()
    shape = shape_of(cells, "X", least=1)
    frame = pandas.DataFrame(cells, copy=False).infer_objects()
    numbers = {}
    for j, dtype in enumerate(frame.dtypes):
        if _kind_by_dtype(dtype, "number") is None:
            column = frame.iloc[:, j]
            if dtype.kind in "biuf":
                numbers[j] = column.to_numpy(float, na_value=np.nan)
            else:
                numbers[j] = _number_words(column, digest.update)
    for _, chunk in StreamTable(_with_columns(frame, numbers) if numbers else frame).chunks():
        digest.update(np.ascontiguousarray(chunk))
    return TableNote(shape, digest.hexdigest())
