"""Decides whether a checkpoint belongs to the study at hand."""

import contextlib
import functools
import itertools
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

from .._base.checks import warn
from .._base.host import backend, processor
from .._core.fields import PARTS
from .._core.model import AbstractModel
from .._jax.fingerprint import LIBRARIES, fingerprint, source_files
from .arguments import differences
from .checkpoint import Checkpoint, CheckpointError, connected
from .devices import count
from .numbers import FIRST

_NUMBERS, _CODE, _SOFTWARE = "(numbers)", "(code)", "(software)"


class Study(NamedTuple):
    """Identifies one call of `simulate` or `sweep`, for comparison with a checkpoint."""

    arguments: Callable[[], dict[str, str]]
    # The version of its numbers: see `numbers.py`.
    numbers: int
    # A digest of what the user's code computes, or None if that cannot be told from the code. Other
    # versions of the libraries may give another digest.
    code: Callable[[], str | None]
    # Recomputes saved pieces. Gives the keys to drop, or None if the pieces are another study's.
    outdated: Callable[[Checkpoint], list[str] | None]


def check_checkpoint(path: Any, arguments: Callable[[], dict[str, str]]) -> None:
    """Raises for any fault of the checkpoint that shows without computing. Creates no file."""
    if path is None:
        return
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
    file = _file_of_process(path)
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
    """The checkpoint at `path`, which is created if need be.

    Another study's is refused. One with another version of the numbers is kept aside.
    """
    if path is None:
        yield Checkpoint()
        return
    (file := _file_of_process(path)).parent.mkdir(parents=True, exist_ok=True)
    arguments, code = study.arguments(), study.code()
    if file.exists() and file.stat().st_size:
        with connected(file) as checkpoint:
            _compare_arguments(checkpoint, arguments)
            numbers = checkpoint.study.get(_NUMBERS, str(FIRST))
        if numbers != str(study.numbers):
            _keep_aside(file)
    with connected(file) as checkpoint:
        saved = checkpoint.study
        if code is None or saved.get(_CODE) != code or _renamed(saved, arguments):
            if code and saved.get(_SOFTWARE) == _software():
                raise _another_study(checkpoint, "a function of yours computes something else now")
            if (outdated := study.outdated(checkpoint.read_only())) is None:
                cause = "a saved piece comes out otherwise when done again"
                if saved.get(_SOFTWARE) != _software():
                    cause += " (or an upgrade has corrected its numbers: see the changelog)"
                raise _another_study(checkpoint, cause)
            header = {_NUMBERS: str(study.numbers), _CODE: code or "", _SOFTWARE: _software()}
            checkpoint.label(arguments | header, outdated)
        yield checkpoint


def _keep_aside(file: Path) -> None:
    """Moves a checkpoint with another version of the numbers to a name that is still free."""
    names = (file.with_name(f"{file.name}.old-{i}") for i in itertools.count(1))
    aside = file.rename(next(name for name in names if not os.path.lexists(name)))
    warn(
        f"checkpoint {str(file)!r} is from a version of jaxdrift whose numbers for this call may "
        f"differ (see the changelog), so the call is computed anew. The old file is kept as "
        f"{str(aside)!r}"
    )


def _another_study(checkpoint: Checkpoint, difference: str) -> CheckpointError:
    return CheckpointError(
        checkpoint.path,
        f"it belongs to another study, as {difference}; give another path, or delete the file to "
        "begin anew",
    )


def _compare_arguments(checkpoint: Checkpoint, arguments: dict[str, str]) -> None:
    renamed = _renamed(checkpoint.study, arguments)
    saved = {renamed.get(name, name): x for name, x in checkpoint.study.items()}
    saved = {name: x for name, x in saved.items() if name not in (_NUMBERS, _CODE, _SOFTWARE)}
    if saved and (found := differences(saved, arguments)):
        more = f", and {len(found) - 4} more differ" if len(found) > 4 else ""
        raise _another_study(checkpoint, ", ".join(found[:4]) + more)


def _renamed(saved: dict[str, str], arguments: dict[str, str]) -> dict[str, str]:
    """The new names of saved arguments, found by their values.

    In earlier releases a user's learner could have a field with a name that is now refused, such
    as `spectrum`. Its checkpoint goes on under the new name, if its pieces come out the same.
    """
    if saved.get(_SOFTWARE) == _software():
        return {}
    new = [name for name in arguments if name not in saved and name.startswith("model.")]
    found = {}
    for name in saved:
        field = name.removeprefix("model.").partition(".")[0]
        if name not in arguments and (field in PARTS or hasattr(AbstractModel, field)):
            for twin in [x for x in new if arguments[x] == saved[name]][:1]:
                found[name] = new.pop(new.index(twin))
    return found


def _file_of_process(path: Any) -> Path:
    file = Path(path).expanduser().absolute()
    if jax.process_count() == 1:
        return file
    return file.with_name(f"{file.name}.{jax.process_index()}-of-{jax.process_count()}")


@functools.cache
def our_code() -> str:
    """A digest of our source and of the libraries' versions, which is the same on any machine."""
    return fingerprint([file.read_bytes() for file in source_files()], _versions())


@functools.cache
def _software() -> str:
    """All that a trace depends on, beside the user's code. Our constants vary with the machine."""
    ours = fingerprint(our_code(), platform.node(), processor(), backend(), count())[:16]
    return ", ".join([f"Python {platform.python_version()}", *_versions(), f"jaxdrift {ours}"])


def _versions() -> list[str]:
    return [f"{name} {version(name)}" for name in LIBRARIES]
