"""The finished pieces of a long job, kept in an SQLite file, whose commits survive any kill.

docs/scale.md describes the format.
"""

import contextlib
import copy
import io
import sqlite3
import threading
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._base.version import __version__

# Files of release 0.1.0 have no number, which reads as 0.
FORMAT = 1
_APPLICATION_ID = 0x6A647266  # "jdrf", in the file's header
_PART_BYTES = 2**26  # SQLite refuses a value above 10⁹ bytes


class CheckpointError(ValueError):
    """The file cannot serve this job."""

    def __init__(self, path: Any, cause: Any) -> None:
        super().__init__(f"checkpoint {str(path)!r} was left as it is: {cause}")


class Checkpoint:
    """Stores pieces, which are lists of arrays, by key. Without a file it stores nothing."""

    def __init__(self, database: sqlite3.Connection | None = None, path: Any = None) -> None:
        self._database, self.path, self._prefix, self._lock = database, path, "", threading.Lock()
        self._is_read_only = False

    def __bool__(self) -> bool:
        return self._database is not None

    def within(self, name: str) -> "Checkpoint":
        """A section of the same file, whose keys are prefixed with `name`."""
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{name}/"
        return part

    def read_only(self) -> "Checkpoint":
        """A view of the same pieces that ignores all writes."""
        view = copy.copy(self)
        view._is_read_only = True
        return view

    def put(self, key: str, arrays: Sequence[Any]) -> None:
        if not self or self._is_read_only:
            return
        if any(np.asarray(array).dtype.hasobject for array in arrays):
            raise TypeError(f"a checkpoint holds only numbers and text, got {list(arrays)!r}")
        np.savez(blob := io.BytesIO(), *arrays)
        data, key = blob.getbuffer(), self._prefix + key
        with self._transaction() as run:
            run("DELETE FROM parts WHERE key = ?", (key,))
            for start in range(0, len(data), _PART_BYTES):
                part = data[start : start + _PART_BYTES]
                run("INSERT INTO parts VALUES (?, ?, ?)", (key, start, part))

    def get(self, key: str) -> list[np.ndarray] | None:
        rows = self._rows(
            "SELECT bytes FROM parts WHERE key = ? ORDER BY start", self._prefix + key
        )
        if not rows:
            return None
        with _naming(self.path):
            arrays = np.load(io.BytesIO(b"".join(part for (part,) in rows)))
            # Under NumPy 2.0 and 2.1, release 0.1.0 stored this option of `savez` as an array.
            return [arrays[name] for name in arrays if name != "allow_pickle"]

    def keys(self, prefix: str = "") -> list[str]:
        """The keys with this prefix, apart from those of the sections made by `within`."""
        rows = self._rows(f"SELECT DISTINCT key FROM parts WHERE {_BEGINS}", self._prefix + prefix)
        keys = (key.removeprefix(self._prefix) for (key,) in rows)
        return [key for key in keys if "/" not in key]

    def clear(self) -> None:
        if not self._is_read_only:
            self._rows(f"DELETE FROM parts WHERE {_BEGINS}", self._prefix)

    def settle(self, key: str, value: Any) -> Any:
        """The value stored under this key. If there is none yet, `value` is stored."""
        if (earlier := self.get(key)) is not None:
            return earlier[0].item()
        self.put(key, [value])
        return value

    @property
    def format(self) -> int:
        return self._rows("PRAGMA user_version")[0][0]

    @property
    def study(self) -> dict[str, str]:
        """The stored description of the study, which is empty in format 0."""
        return dict(self._rows("SELECT name, value FROM study")) if self.format else {}

    def label(self, study: dict[str, str], outdated: Sequence[str] = ()) -> None:
        """Replaces the description of the study, and upgrades the file to the present format. The
        `outdated` pieces are deleted in the same transaction.
        """
        unnumbered = not self.format
        with self._transaction() as run:
            if unnumbered:
                run(f"PRAGMA application_id = {_APPLICATION_ID}")
                run(f"PRAGMA user_version = {FORMAT}")
                run("CREATE TABLE main.study (name TEXT PRIMARY KEY, value TEXT)")
                run("CREATE TABLE main.parts (key TEXT, start, bytes, PRIMARY KEY (key, start))")
                run("INSERT INTO main.parts SELECT * FROM temp.parts WHERE key != 'study'")
                run("DROP VIEW temp.parts")
                run("DROP TABLE IF EXISTS pieces")
            for key in outdated:
                run("DELETE FROM parts WHERE key = ?", (key,))
            run("DELETE FROM study")
            for row in study.items():
                run("INSERT INTO study VALUES (?, ?)", row)

    def _rows(self, statement: str, *values: Any) -> list[Any]:
        if self._database is None:
            return []
        with self._lock, _naming(self.path):
            return self._database.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        assert self._database is not None
        with self._lock, _naming(self.path), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database.execute


# SQL for "the key begins with ?1". 1114111 is the last code point of Unicode.
_BEGINS = "key >= ?1 AND key < ?1 || char(1114111)"


@contextlib.contextmanager
def connected(path: Path) -> Iterator[Checkpoint]:
    """The checkpoint in that file, which may be new or empty. Any other file is refused."""
    with contextlib.ExitStack() as stack:
        with _naming(path):
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            stack.callback(database.close)
            pages, size, application, number = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "page_size", "application_id", "user_version")
            )
        if path.stat().st_size and application != _APPLICATION_ID:
            raise CheckpointError(path, "it is another program's file")
        if path.stat().st_size < pages * size:
            raise CheckpointError(path, _DAMAGED.format("its end is missing"))
        if number > FORMAT:
            raise CheckpointError(
                path,
                f"it has format {number}, and jaxdrift {__version__} reads formats up to {FORMAT}; "
                "upgrade jaxdrift",
            )
        if not number:
            # Format 0 has each piece in one row. A view reads it without changing the file.
            with _naming(path):
                old = database.execute("PRAGMA table_info(pieces)").fetchall()
                rows = "key, 0, arrays FROM pieces" if old else "0, 0, 0 WHERE false"
                database.execute(f"CREATE TEMP VIEW parts (key, start, bytes) AS SELECT {rows}")
        yield Checkpoint(database, path)


_DAMAGED = "it is damaged or is no checkpoint ({}); copy it again, or give another path"


@contextlib.contextmanager
def _naming(path: Any) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:  # locked, forbidden, or the disk is full
        raise CheckpointError(path, error) from None
    except (sqlite3.DatabaseError, zipfile.BadZipFile, EOFError, ValueError) as error:
        raise CheckpointError(path, _DAMAGED.format(error)) from None
