"""A checkpoint's file: a header of texts, and the finished pieces of a long job by name.

The file is an SQLite database, whose commits survive any kill. docs/appendix/scale.md describes
the format, and `resuming.py` decides whether the pieces may be used.
"""

import contextlib
import copy
import io
import sqlite3
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .._base.version import __version__

# Files of release 0.1.0 have no number, which reads as 0, and no header.
FORMAT = 1
_APPLICATION_ID = 0x6A647266  # "jdrf", by which SQLite tells one program's files from another's
_PART_BYTES = 2**26  # SQLite refuses a value above 10⁹ bytes
# SQL for "the key begins with ?1". 1114111 is the last code point of Unicode.
_BEGINS = "key >= ?1 AND key < ?1 || char(1114111)"
_DAMAGED = "it is damaged or is no checkpoint ({}); copy it again, or give another path"


class CheckpointError(ValueError):
    """The file cannot serve this job."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"checkpoint {str(path)!r} was left as it is: {cause}")


class Checkpoint:
    """Stores pieces, which are lists of arrays, by key. Several threads may use it at once."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.path = path
        self._database, self._prefix, self._lock = database, "", threading.Lock()

    def section(self, name: str) -> "Checkpoint":
        """A view of the same file whose keys are prefixed with `name`."""
        section = copy.copy(self)
        section._prefix = f"{self._prefix}{name}/"
        return section

    def put(self, key: str, arrays: Sequence[ArrayLike]) -> None:
        np.savez(blob := io.BytesIO(), *arrays)
        data, key = blob.getbuffer(), self._prefix + key
        with self._transaction() as database:
            database.execute("DELETE FROM parts WHERE key = ?", (key,))
            for start in range(0, len(data), _PART_BYTES):
                part = data[start : start + _PART_BYTES]
                database.execute("INSERT INTO parts VALUES (?, ?, ?)", (key, start, part))

    def get(self, key: str) -> list[np.ndarray] | None:
        query = "SELECT bytes FROM parts WHERE key = ? ORDER BY start"
        if not (rows := self._execute(query, self._prefix + key)):
            return None
        with _explain_errors(self.path):
            return list(np.load(io.BytesIO(b"".join(part for (part,) in rows))).values())

    def setdefault(self, key: str, value: int) -> int:
        """The number stored under this key. If there is none yet, `value` is stored."""
        if (earlier := self.get(key)) is not None:
            return earlier[0].item()
        self.put(key, [value])
        return value

    def pieces(self) -> Iterator[list[np.ndarray]]:
        """The pieces of this section, apart from those of the sections within it."""
        rows = self._execute(f"SELECT DISTINCT key FROM parts WHERE {_BEGINS}", self._prefix)
        for (whole_key,) in rows:
            key = whole_key.removeprefix(self._prefix)
            if "/" not in key and (piece := self.get(key)):
                yield piece

    def clear(self) -> None:
        """Deletes the pieces of this section, and of the sections within it."""
        self._execute(f"DELETE FROM parts WHERE {_BEGINS}", self._prefix)

    def read_header(self) -> dict[str, str]:
        """The header, which is empty in a new file and in format 0."""
        [(file_format,)] = self._execute("PRAGMA user_version")
        return dict(self._execute("SELECT name, value FROM study")) if file_format else {}

    def create(self, header: Mapping[str, str]) -> None:
        """Makes an empty file a checkpoint. Its header never changes after this."""
        with self._transaction() as database:
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("CREATE TABLE study (name TEXT PRIMARY KEY, value TEXT)")
            database.execute(
                "CREATE TABLE parts (key TEXT, start, bytes, PRIMARY KEY (key, start))"
            )
            database.executemany("INSERT INTO study VALUES (?, ?)", header.items())

    def _execute(self, statement: str, *values: str) -> list[tuple]:
        with self._lock, _explain_errors(self.path):
            return self._database.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _explain_errors(self.path), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database


@contextlib.contextmanager
def connect(path: Path) -> Iterator[Checkpoint]:
    """The checkpoint in that file, which may be new or empty. Any other file is refused."""
    with contextlib.ExitStack() as stack:
        with _explain_errors(path):
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            stack.callback(database.close)
            pages, page_size, application, file_format = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "page_size", "application_id", "user_version")
            )
        if path.stat().st_size and application != _APPLICATION_ID:
            raise CheckpointError(path, "it is another program's file")
        if path.stat().st_size < pages * page_size:
            raise CheckpointError(path, _DAMAGED.format("its end is missing"))
        if file_format > FORMAT:
            raise CheckpointError(
                path,
                f"it has format {file_format}, and jaxdrift {__version__} reads formats up to "
                f"{FORMAT}; upgrade jaxdrift",
            )
        yield Checkpoint(database, path)


@contextlib.contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:  # locked, forbidden, or the disk is full
        raise CheckpointError(path, str(error)) from None
    except (sqlite3.DatabaseError, zipfile.BadZipFile, EOFError, ValueError) as error:
        raise CheckpointError(path, _DAMAGED.format(error)) from None
