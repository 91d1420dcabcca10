"""The finished pieces of a long job, kept in an SQLite file, whose commits survive any kill."""

import contextlib
import io
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

_APPLICATION_ID = 0x6A647266  # "jdrf", in the file's header


class Checkpoint:
    """Lists of arrays by key. Without a file it forgets everything."""

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database, self._lock = database, threading.Lock()

    def __bool__(self) -> bool:
        return self._database is not None

    def put(self, key: str, arrays: Sequence[Any]) -> None:
        if self._database is not None:
            np.savez(blob := io.BytesIO(), *arrays, allow_pickle=False)
            self._run("REPLACE INTO pieces VALUES (?, ?)", key, blob.getvalue())

    def get(self, key: str) -> list[np.ndarray] | None:
        rows = self._run("SELECT arrays FROM pieces WHERE key = ?", key)
        return list(np.load(io.BytesIO(rows[0][0])).values()) if rows else None

    def under(self, prefix: str) -> Iterator[Any]:
        """The arrays of every key that begins so."""
        keys = self._run("SELECT key FROM pieces WHERE key LIKE ?", prefix + "%")
        return (self.get(key) for (key,) in keys)

    def settle(self, key: str, value: Any) -> Any:
        """The value that the job's first call gave for this key."""
        if (earlier := self.get(key)) is not None:
            return earlier[0].item()
        self.put(key, [value])
        return value

    def _run(self, statement: str, *values: Any) -> list[Any]:
        if self._database is None:
            return []
        with self._lock:
            return self._database.execute(statement, values).fetchall()


def another_study(path: Any) -> ValueError:
    return ValueError(
        f"checkpoint {os.fspath(path)!r} belongs to another study (other arguments, code or "
        "versions) and was left as it is; give another path, or delete the file to begin anew"
    )


def check_path(path: Any) -> None:
    if path is not None and not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, got {path!r}")


@contextlib.contextmanager
def opened(path: Any, study: Callable[[], str]) -> Iterator[Checkpoint]:
    """The checkpoint at `path` of the study with that fingerprint. Any other file is refused."""
    if path is None:
        yield Checkpoint()
        return
    path = Path(path).expanduser().absolute()
    if jax.process_count() > 1:
        path = path.with_name(f"{path.name}.{jax.process_index()}-of-{jax.process_count()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            stack.callback(database.close)
            if not database.execute("PRAGMA page_count").fetchone()[0] and not path.stat().st_size:
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's file")
            database.execute("CREATE TABLE IF NOT EXISTS pieces (key TEXT PRIMARY KEY, arrays)")
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"checkpoint {str(path)!r} cannot be used and was left as it is: {error}"
            ) from None
        checkpoint, identity = Checkpoint(database), study()
        if checkpoint.settle("study", identity) != identity:
            raise another_study(path)
        yield checkpoint
