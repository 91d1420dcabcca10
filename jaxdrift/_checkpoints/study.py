"""Decides whether a checkpoint belongs to the study at hand."""

import contextlib
import functools
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

from .._fingerprint import LIBRARIES, fingerprint, source_files
from .._host import backend, processor
from .arguments import differences
from .store import Checkpoint, CheckpointError, connected

_CODE, _SOFTWARE = "(code)", "(software)"


class Study(NamedTuple):
    arguments: Callable[[], dict[str, str]]
    # A digest of what the user's code in it computes. Other software may give another.
    code: Callable[[], str]
    # Whether saved pieces come out as they are saved when they are done again.
    reproduces: Callable[[Checkpoint], bool]


def check_checkpoint(path: Any, arguments: Callable[[], dict[str, str]]) -> None:
    """Raises for what is wrong with it that can be told without any work. Creates nothing."""
    if path is None:
        return
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
    file = _own_file(path)
    try:
        tempfile.TemporaryFile(dir=next(x for x in file.parents if x.exists())).close()
        if file.exists():
            file.open("rb+").close()
    except OSError as error:
        raise ValueError(f"checkpoint {str(file)!r} cannot be written: {error.strerror}") from None
    if file.exists():
        with connected(file) as checkpoint:
            _compare_arguments(checkpoint, arguments())


@contextlib.contextmanager
def opened(path: Any, study: Study) -> Iterator[Checkpoint]:
    """The checkpoint at `path`, which is created if need be. Another study's is refused."""
    if path is None:
        yield Checkpoint()
        return
    (file := _own_file(path)).parent.mkdir(parents=True, exist_ok=True)
    with connected(file) as checkpoint:
        saved, arguments, code = checkpoint.study, study.arguments(), study.code()
        _compare_arguments(checkpoint, arguments)
        if saved.get(_CODE) != code:
            if saved.get(_SOFTWARE) == _software():
                raise another_study(checkpoint, "a function of yours computes something else now")
            if not study.reproduces(checkpoint):
                raise another_study(checkpoint, "a saved piece comes out otherwise when done again")
            checkpoint.label(arguments | {_CODE: code, _SOFTWARE: _software()})
        yield checkpoint


def another_study(checkpoint: Checkpoint, difference: str) -> CheckpointError:
    return CheckpointError(
        checkpoint.path,
        f"it belongs to another study, as {difference}; give another path, or delete the file to "
        "begin anew",
    )


def _compare_arguments(checkpoint: Checkpoint, arguments: dict[str, str]) -> None:
    saved = {name: x for name, x in checkpoint.study.items() if name not in (_CODE, _SOFTWARE)}
    if saved and (found := differences(saved, arguments)):
        more = f", and {len(found) - 4} more differ" if len(found) > 4 else ""
        raise another_study(checkpoint, ", ".join(found[:4]) + more)


def _own_file(path: Any) -> Path:
    file = Path(path).expanduser().absolute()
    if jax.process_count() == 1:
        return file
    return file.with_name(f"{file.name}.{jax.process_index()}-of-{jax.process_count()}")


@functools.cache
def _software() -> str:
    """All that a trace depends on, beside the user's code. Our constants vary with the machine."""
    source = [file.read_bytes() for file in source_files()]
    versions = [f"{name} {version(name)}" for name in LIBRARIES]
    ours = fingerprint(source, platform.node(), processor(), backend())[:16]
    return ", ".join([f"Python {platform.python_version()}", *versions, f"jaxdrift {ours}"])
