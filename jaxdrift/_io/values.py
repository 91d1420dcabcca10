"""Reads the values that TOML has no type for, which an experiment file writes as small tables."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas

from .._base.checks import FINITE, POSITIVE, choice, flag, integer
from .._base.input_table import TableNote, note_of
from .._core.state import RandomStart, State
from .._core.timeline import Switch
from .._results import vocabulary
from .._results.replayed import Replay
from .._worlds.spectra import Spectrum
from .error_curves import read_errors, read_times
from .input_files import Labelled, Names, NewRows, in_file, read_inputs
from .netcdf import load
from .table_files import SHEETS, ColumnName
from .target_files import TargetFile
from .text import inner_suffix

# A table of TOML, or the arguments that were read from one.
type Table = Mapping[str, object]

_QUANTITIES = "error", "loss"
_SPECTRA = {"spectrum": Spectrum, "power_law": Spectrum.power_law, "of": Spectrum.of}


class Mistake(ValueError):
    """A fault in an experiment, which already says where it is."""


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except Mistake:
        raise
    except (ValueError, TypeError, OSError, OverflowError) as error:
        raise Mistake(f"{place}: {error}") from None


class Reader:
    """Turns tables into arguments. Paths in them are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.inputs: set[Path] = set()  # the files that it has read
        self.spectra: list[TableNote] = []  # the tables whose spectra it has taken
        self._quantity = "error"  # what a fit takes from a file as its `errors`

    def arguments(self, place: str, table: object, keys: Mapping[str, bool]) -> dict[str, Any]:
        with at(place):
            if not isinstance(table, dict):
                raise TypeError(
                    f"must be a table, such as [{place}] with keys below, got {table!r}"
                )
            for key in table:
                with at(f"{place}.{key}"):
                    choice("the key", key, keys)
            if missing := [key for key, required in keys.items() if required and key not in table]:
                raise ValueError(f"needs the key {missing[0]!r}")
            if "errors" in table:
                self._quantity = choice("quantity", table.get("quantity", "error"), _QUANTITIES)
        return {key: self.value(f"{place}.{key}", key, x) for key, x in table.items()}

    def build[T](self, place: str, table: object, function: Callable[..., T]) -> T:
        arguments = self.arguments(place, table, vocabulary.keys(function))
        with at(place):
            return function(**arguments)

    def choose_kind[T](
        self, place: str, table: object, key: str, kinds: Mapping[str, T]
    ) -> tuple[T, Table]:
        """The kind that the table's `key` names, in any case, and the rest of the table."""
        with at(f"{place}.{key}"):
            if not isinstance(table, dict) or key not in table:
                raise ValueError(f"is missing; it must be one of {', '.join(map(repr, kinds))}")
            name = table[key].lower() if isinstance(table[key], str) else table[key]
            return kinds[choice(key, name, kinds)], {k: x for k, x in table.items() if k != key}

    def value(self, place: str, key: str, value: object) -> Any:
        with at(place):
            if isinstance(value, list):
                return [self.value(place, key, x) for x in value]
            if isinstance(value, dict):
                return self._table(place, key, value)
            if isinstance(value, int | float) and value > vocabulary.LIMITS.get(key, np.inf):
                raise ValueError(f"must be at most {vocabulary.LIMITS[key]:,}, got {value:,}")
            if key == "checkpoint" and isinstance(value, str):
                return self._folder / Path(value).expanduser()
            return value

    def _table(self, place: str, key: str, table: Table) -> Any:
        if key in ("over", "bounds"):
            return {k: self.value(f"{place}.{k}", k, x) for k, x in _flatten_keys(table).items()}
        if key == "switches":
            return self.build(place, table, Switch)
        if key == "spectrum":
            return self._spectrum(place, table)
        if key in ("data", "test"):
            return self.build(place, table, self._data)
        if key == "target":
            return self.build(place, table, self._target_file)
        if key == "predict":
            return self.build(place, table, self._new_rows)
        if key in vocabulary.modules() and "kind" not in table:
            return self.build(place, table, vocabulary.modules()[key])
        parts = {"drift": vocabulary.drifts, "optimizer": vocabulary.optimizers}
        if key in parts:  # it is no row of numbers, so it must name its kind
            kind, rest = self.choose_kind(place, table, "kind", parts[key]())
            return self.build(place, rest, kind)
        if key == "fn":
            verb, rest = self.choose_kind(place, table, "verb", vocabulary.verbs())
            optional = dict.fromkeys(vocabulary.keys(verb), False)
            return functools.partial(verb, **self.arguments(place, rest, optional))
        if "file" in table:
            keys = {"file": True, "column": False, "encoding": False}
            return self._file(key, **self.arguments(place, table, keys))
        if key in ("start", "guess") and table.keys() & {"R", "Q"}:
            return self.build(place, table, State if table.keys() - {"Q"} else RandomStart)
        if key in ("start", "guess"):
            raise ValueError("must be { R = …, Q = … }, { Q = … } or { file = … }")
        for name, kinds in ("schedule", vocabulary.schedules()), ("kind", vocabulary.modules()):
            if name in table:
                kind, rest = self.choose_kind(place, table, name, kinds)
                return self.build(place, rest, kind)
        for entry in table:
            with at(f"{place}.{entry}"):
                choice(
                    "the key", entry, [*vocabulary.keys(_evenly_spaced), "schedule", "kind", "file"]
                )
        return self.build(place, table, _evenly_spaced)

    def _spectrum(self, place: str, table: Table) -> Any:
        """Builds a spectrum, of the `kind` that the table names or else that its keys imply."""
        if "kind" in table:
            make, table = self.choose_kind(place, table, "kind", _SPECTRA)
        elif table.keys() & {"data", "file"}:
            make = Spectrum.of
        else:
            make = Spectrum.power_law if table.keys() & {"exponent", "N"} else Spectrum
        if "file" in table and "data" not in table:
            source = {key: x for key, x in table.items() if key in vocabulary.keys(self._data)}
            table = {"data": source} | {key: x for key, x in table.items() if key not in source}
        arguments = self.arguments(place, table, vocabulary.keys(make))
        if isinstance(arguments.get("data"), Labelled):
            arguments["data"] = arguments["data"].X
        spectrum = make(**arguments)
        if "data" in arguments:
            self.spectra.append(note_of(arguments["data"]))
        return spectrum

    def _data(
        self,
        file: object,
        header: bool | None = None,
        drop: Names = (),
        target: ColumnName | TargetFile | None = None,
        encoding: str | None = None,
        categories: Names = (),
    ) -> np.ndarray | pandas.DataFrame | Labelled:
        path = self._path(file)
        with in_file(file):
            return read_inputs(path, header, drop, target, encoding, categories)

    def _target_file(
        self,
        file: object,
        column: ColumnName | None = None,
        header: bool | None = None,
        encoding: str | None = None,
    ) -> TargetFile:
        if type(column) not in (str, int, type(None)):
            raise TypeError(f"column must be a name, or a number from 1, got {column!r}")
        header = header if header is None else flag("header", header)
        return TargetFile(self._path(file), column, header, encoding)

    def _new_rows(
        self,
        file: object,
        header: bool | None = None,
        drop: Names = (),
        encoding: str | None = None,
    ) -> NewRows:
        return NewRows(self._path(file), header, drop, encoding)

    def _path(self, file: object) -> Path:
        if not isinstance(file, str):
            raise TypeError(f"file must be a path in quotes, got {file!r}")
        path = self._folder / Path(file).expanduser()
        self.inputs.add(path.resolve())
        if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers"):
            raise ValueError(f"{file} is a workbook; save its table as CSV")
        return path

    def _file(
        self, key: str, file: object, column: object = None, encoding: str | None = None
    ) -> Any:
        """Times and errors are taken from a table or a result; a start is the result itself."""
        path, errors = self._path(file), functools.partial(read_errors, quantity=self._quantity)
        sources = {"alphas": ("alpha", read_times), "errors": (self._quantity, errors)}
        field, read = sources.get(key, (None, None))
        if inner_suffix(path) not in SHEETS or h5py.is_hdf5(path):
            if column is not None or encoding is not None:
                raise ValueError(f"column and encoding are for a CSV file, got {file}")
            result = load(path)
            if key == "alphas" and isinstance(result, Replay):  # which `fit` takes whole
                return result
            return np.asarray(getattr(result, field, None)) if field else result
        if read is None:
            raise ValueError(f"{file} is a table, which can give only alphas and errors; use .nc")
        with in_file(file):
            return read(path, column, encoding=encoding)


def _evenly_spaced(stop: float, num: int, start: float = 0, log: bool = False) -> np.ndarray:
    """NumPy's `linspace`, or with `log` its `geomspace`."""
    allowed, space = (POSITIVE, np.geomspace) if flag("log", log) else (FINITE, np.linspace)
    return space(
        allowed.scalar("start", start), allowed.scalar("stop", stop), integer("num", num, 1)
    )


def _flatten_keys(table: Table) -> Table:
    """TOML reads the unquoted key variances.0 as a table within a table."""
    flat = {}
    for key, value in table.items():
        inner = value if isinstance(value, dict) else {}
        if inner and all(isinstance(x, list | dict) for x in inner.values()):
            flat |= {f"{key}.{k}": x for k, x in _flatten_keys(inner).items()}
        else:
            flat[key] = value
    return flat
