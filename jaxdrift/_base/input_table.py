"""A user's table of inputs: checked, centred and scaled, in one copy."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from .checks import is_traced, warn
from .containers import from_arrow, is_pandas
from .host import check_memory

if TYPE_CHECKING:
    import pandas

# A user's table before its cells are checked.
type Cells = np.ndarray | pandas.DataFrame | pandas.Series
# Rows of floats: NumPy's, or JAX's if they are traced.
type Rows = np.ndarray | Array

CHUNK = 2**18  # numbers that are worked on at once
_MANY_COLUMNS = 8  # from this many columns on, one with most of the variance draws a warning
ALIGNMENT = 64  # bytes, at which JAX takes a CPU's array without copying it


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class TableNote(NamedTuple):
    """What a result records of a table: its shape, and the SHA-256 of its rows as float64."""

    shape: tuple[int, int]
    digest: str | None  # None for a traced table

    def attributes(self) -> dict[str, Any]:
        return {"data_shape": list(self.shape), "data_digest": str(self.digest)}

    def __str__(self) -> str:
        return "a table of {} × {}, digest {}".format(*self.shape, self.digest)


class Table(NamedTuple):
    """Inputs, scaled so that every column has the mean 0 and the columns' mean variance is 1."""

    rows: Any
    note: TableNote
    # Gives other rows the shift and the factor that these have had.
    scaled_alike: Callable[[Rows], Any]

    @classmethod
    def of(cls, data: object, dtype: DTypeLike = float) -> "Table":
        if is_traced(data):
            rows = jnp.asarray(data, float)
            note, centre = TableNote(shape_of(rows), None), rows.mean(axis=0)
            size = jnp.sqrt(jnp.mean((rows - centre) ** 2))
            return cls(((rows - centre) / size).astype(dtype), note, lambda x: (x - centre) / size)
        data = as_cells(data)
        count, N = shape = shape_of(data)
        check_size(shape, np.dtype(dtype).itemsize)
        digest, mean, unit = hashlib.sha256(), np.zeros(N), 0.0
        first = next(_chunks(data))[1][0]  # from which a constant column differs by exactly 0
        for _, chunk in _chunks(data):
            digest.update(chunk)
            shifted = chunk - first
            mean += np.full(len(chunk), 1 / count) @ shifted
            unit = max(unit, shifted.max(), -shifted.min())
        if not unit:
            raise ValueError("data must vary, but all its rows are the same")
        rows, squares = empty_aligned(shape, dtype), np.zeros(N)
        for span, chunk in _chunks(data):
            shifted = chunk - first
            shifted -= mean
            shifted /= unit
            rows[span] = shifted
            squares += np.einsum("ij,ij->j", shifted, shifted)
        rows *= (factor := math.sqrt(rows.size / squares.sum()))
        _warn_of_mistakes(data, squares / squares.sum())
        note = TableNote(shape, digest.hexdigest())
        return cls(rows, note, lambda x: (x - first - mean) / unit * factor)

    def eigenvalues(self) -> np.ndarray:
        """The eigenvalues of the inputs' covariance, in falling order."""
        (count, N), X = self.rows.shape, self.rows
        values = np.linalg.eigvalsh(X.T @ X if count >= N else X @ X.T)[::-1] / count
        values[values < N * np.finfo(float).eps * values[0]] = 0
        return np.pad(values, (0, N - len(values)))


def note_of(data: object, name: str = "data") -> TableNote:
    data, digest = as_cells(data, name), hashlib.sha256()
    shape = shape_of(data, name, least=1)
    for _, chunk in _chunks(data, name):
        digest.update(chunk)
    return TableNote(shape, digest.hexdigest())


def finite_rows(name: str, data: object) -> Any:
    """A table of one or more rows as float64, unscaled. Raises for a bad cell."""
    if is_traced(data):
        shape_of(rows := jnp.asarray(data, float), name, least=1)
        return rows
    data = as_cells(data, name)
    check_size(shape := shape_of(data, name, least=1), np.float64().itemsize)
    rows = empty_aligned(shape, float)
    for span, chunk in _chunks(data, name):
        rows[span] = chunk
    return rows


def _holds_numbers(data: Cells) -> bool:
    """Whether the dtypes allow only numbers and gaps."""
    dtypes = np.array(data.dtypes, object).flat if is_pandas(data) else [data.dtype]
    return all(x.kind in "biuf" for x in dtypes)


def columns_of(data: object) -> tuple[str, ...] | None:
    """The names of a DataFrame's columns."""
    columns = getattr(from_arrow(data), "columns", None)
    return None if columns is None else tuple(map(str, columns))


def check_same_columns(
    name: str,
    rows: _Shaped,
    names: Sequence[str] | None,
    other: str,
    N: int,
    others: Sequence[str] | None,
) -> None:
    """Raises unless these rows have N columns, with the same names as the other table's, if any."""
    if rows.shape[1] != N:
        raise ValueError(f"{name} must have the {N} columns of {other}, got {rows.shape[1]}")
    for j, (ours, theirs) in enumerate(zip(names or (), others or (), strict=False)):
        if ours != theirs:
            raise ValueError(
                f"{name} must have the columns of {other} in their order, but column {j} (counted "
                f"from 0) is {ours!r} here and {theirs!r} there"
            )


def row_name(data: object, i: int) -> str:
    """A row as a message names it: by a pandas object's index, or else by its position."""
    if is_pandas(data):
        word = "line" if data.index.name == "line" else "row"
        return f"{word} {data.index[i : i + 1].tolist()[0]!r}"
    return f"row {i}"


def place_of_cell(data: object, i: int, j: int) -> str:
    if is_pandas(data):
        return f"{row_name(data, i)}, column {list(data)[j]!r}"
    return f"row {i}, column {j} (counted from 0)"


def check_size(shape: tuple[int, ...], itemsize: int) -> None:
    what = "a table of " + " × ".join(f"{size:,}" for size in shape)
    check_memory(what, math.prod(shape) * itemsize, "use fewer rows or columns")


def _warn_of_mistakes(data: Cells, shares: np.ndarray) -> None:
    """`shares` has each column's share of the total variance."""
    count, N = data.shape
    if N >= _MANY_COLUMNS and shares[j := int(shares.argmax())] > 0.5:
        column = repr(list(data)[j]) if is_pandas(data) else f"{j} (counted from 0)"
        warn(
            f"column {column} of data holds {shares[j]:.0%} of the variance. Drop it if it is an "
            "index or a label, and standardise the columns if their units differ"
        )
    if count == N > 2 and np.allclose(square := np.asarray(data, float), square.T, atol=0):
        warn(
            "data is symmetric like a covariance matrix, but its rows are taken for examples; "
            "a covariance C has Spectrum(numpy.linalg.eigvalsh(C))"
        )


def as_cells(data: object, name: str = "data") -> Cells:
    """The data as a DataFrame or an array, without a copy if it is one already."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(
            f"{name} must be an array or a DataFrame, got {data!r}; read the file with pandas or "
            'NumPy, or in an experiment file write { file = "x.csv" }'
        )
    if isinstance(data, tuple) and list(map(np.ndim, data[:3])) == [2, 1]:
        raise TypeError(
            f"{name} must be a table of inputs alone, whose targets come from random teachers, got "
            "a table and its targets. To learn from those, use replay(model, X, y)"
        )
    if is_pandas(data := from_arrow(data)) or isinstance(data, np.ma.MaskedArray):
        return data
    if isinstance(data, list | tuple):  # NumPy would turn all its cells into text if one is
        widths = [len(row) if hasattr(row, "__len__") else None for row in data]
        if uneven := [i for i, width in enumerate(widths) if width != widths[0]]:
            i = uneven[0]
            raise ValueError(f"row {i} of {name} has {widths[i]} cells, and row 0 has {widths[0]}")
        return array if (array := np.array(data)).dtype.kind in "biuf" else np.array(data, object)
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} must be dense, got a sparse matrix; pass {name}.toarray()")
    return np.asarray(data)


def shape_of(data: Cells | Array, name: str = "data", least: int = 2) -> tuple[int, int]:
    if len(data.shape) != 2 or data.shape[0] < least or not data.shape[1]:
        raise ValueError(
            f"{name} must be a table with a row for each of {'two' if least > 1 else 'one'} or "
            f"more examples and a column for each input, got shape {data.shape}"
        )
    return data.shape[0], data.shape[1]


def _chunks(data: Cells, name: str = "data") -> Iterator[tuple[slice, np.ndarray]]:
    """Yields slices of a few rows, each with those rows as float64. Raises for a bad cell."""
    step, is_numeric = max(1, CHUNK // data.shape[1]), is_pandas(data) and _holds_numbers(data)
    for span in (slice(first, first + step) for first in range(0, len(data), step)):
        part: Any = data.iloc[span] if is_pandas(data) else data[span]
        cells = part.to_numpy(float, na_value=np.nan) if is_numeric else np.asarray(part)
        if cells.dtype.kind in "biuf":
            numbers = np.ascontiguousarray(cells, float)
        else:
            numbers = np.array([[number_in(x) for x in row] for row in cells])
        good = np.isfinite(numbers)
        if np.ma.isMaskedArray(part):
            good &= ~part.mask
        if not good.all():
            i, j = np.argwhere(~good)[0].tolist()
            cause = "is empty" if np.isfinite(numbers[i, j]) else fault_of(cells[i, j])
            place = place_of_cell(data, span.start + i, j)
            raise ValueError(f"{name} must have a finite number in every cell, but {place} {cause}")
        yield span, numbers


def number_in(cell: object) -> float:
    return float(cell) if isinstance(cell, Real | np.bool_) else math.nan


def fault_of(cell: object) -> str:
    if isinstance(cell, str | bytes):
        return f"holds the text {str(cell)!r:.40}"
    if isinstance(cell, Real):
        return "is infinite" if math.isinf(cell) else "is empty (NaN)"
    return "is empty" if str(cell) in ("None", "<NA>", "NaT") else f"holds {cell!r:.40}"


def empty_aligned(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """An array that JAX can take without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    first = -memory.ctypes.data % ALIGNMENT
    return memory[first : first + size].view(dtype).reshape(shape)
