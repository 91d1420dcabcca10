"""Atomic writes: an interrupted writer leaves the old file, never half of a new one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose file then takes the place of `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxdrift-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
