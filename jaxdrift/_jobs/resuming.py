"""Decides by a checkpoint's header, and by nothing else, whether its pieces may be used.

    the file's header                                 what happens
    another call                                      an error; the file stays as it is
    this call, this code and this version             the call resumes
    this call, but other or unknown code or version   the file is kept aside, and a new one begun

The version of the numbers is a digest of our own source, so nobody has to remember to raise it.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax

from .._base.checks import warn
from .._base.version import __version__
from .._jax.fingerprint import LIBRARIES
from .._jax.program_store import source_digest
from .arguments import Arguments, follow_renaming, list_differences
from .checkpoint import Checkpoint, CheckpointError, connect

type FileName = str | os.PathLike[str]

# The header's entries beside the arguments. Earlier releases also wrote "(software)".
_CODE, _NUMBERS = "(code)", "(numbers)"
# Stands in a header for what cannot be identified. It matches nothing, not even itself.
_UNKNOWN = "unknown"
# A refusal names at most this many of the arguments that differ.
_NAMED_DIFFERENCES = 4


class Call(NamedTuple):
    """Identifies one call of `simulate` or `sweep`."""

    arguments: Arguments
    # A digest of the user's code behind the saved pieces, or None if it cannot be identified.
    code: str | None


class Opened(NamedTuple):
    checkpoint: Checkpoint
    is_resumed: bool


def check_checkpoint(path: FileName, arguments: Callable[[], Arguments]) -> None:
    """Raises for any fault of the checkpoint that shows without a trace. Creates no file."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
    file = _file_of_process(path)
    try:
        tempfile.TemporaryFile(dir=next(x for x in file.parents if x.exists())).close()
        if file.exists():
            file.open("rb+").close()
    except OSError as error:
        raise ValueError(f"checkpoint {str(file)!r} cannot be written: {error.strerror}") from None
    _read_header(file, arguments())


@contextlib.contextmanager
def open_checkpoint(path: FileName, call: Call) -> Iterator[Opened]:
    """The checkpoint at `path`, which holds no piece but those of this call, code and version."""
    file = _file_of_process(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    code = _UNKNOWN if call.code is None else call.code
    header = call.arguments | {_CODE: code, _NUMBERS: _version_of_numbers()}
    saved = _read_header(file, call.arguments)
    if saved is not None and (reason := _why_stale(saved, header)):
        aside, saved = _keep_aside(file), None
        warn(
            f"checkpoint {str(file)!r} cannot be resumed, since {reason}. So the call is computed "
            f"anew, and the old file is kept as {str(aside)!r}"
        )
    elif reason := _why_stale(header, header):
        warn(f"checkpoint {str(file)!r} will not let this call resume, since {reason}")
    with connect(file) as checkpoint:
        if saved is None:
            checkpoint.create(header)
        yield Opened(checkpoint, is_resumed=saved is not None)


def _read_header(file: Path, arguments: Arguments) -> dict[str, str] | None:
    """The file's header, or None if nothing was written yet. Another call's file is refused."""
    if not file.exists():
        return None
    with connect(file) as checkpoint:
        header = checkpoint.read_header()
    # Asked only now, since connecting rolls back a first write that a kill has cut short.
    if not file.stat().st_size:
        return None
    saved = {name: text for name, text in header.items() if not name.startswith("(")}
    if header.get(_NUMBERS) != _version_of_numbers():  # so it will not be resumed in any case
        saved = follow_renaming(saved, arguments)
    if saved and (differences := list_differences(saved, arguments)):
        unnamed = len(differences) - _NAMED_DIFFERENCES
        more = f", and {unnamed} more differ" if unnamed > 0 else ""
        raise CheckpointError(
            file,
            f"it belongs to another call, as {', '.join(differences[:_NAMED_DIFFERENCES])}{more}; "
            "give another path, or delete the file to begin anew",
        )
    return header


def _why_stale(saved: dict[str, str], current: dict[str, str]) -> str | None:
    """Why the pieces under the `saved` header may not be used, or None if they may."""
    if current[_NUMBERS] == _UNKNOWN:
        return "jaxdrift's files have changed since this process imported them"
    if saved.get(_NUMBERS) != current[_NUMBERS]:
        return "it is from another version of jaxdrift or its libraries, whose numbers may differ"
    if current[_CODE] == _UNKNOWN:
        return "a function of yours calls back to Python, which hides what it computes"
    if saved.get(_CODE) != current[_CODE]:
        return (
            "a function of yours computes something else now, or traces otherwise on this machine"
        )
    return None


def _version_of_numbers() -> str:
    """All that decides a call's numbers beside the call itself, up to rounding."""
    if (source := source_digest()) is None:
        return _UNKNOWN
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return f"jaxdrift {__version__} with the source {source}, {libraries}"


def _keep_aside(file: Path) -> Path:
    """Moves the file to a name that is still free."""
    names = (file.with_name(f"{file.name}.old-{i}") for i in itertools.count(1))
    return file.rename(next(name for name in names if not os.path.lexists(name)))


def _file_of_process(path: FileName) -> Path:
    file = Path(path).expanduser().absolute()
    if jax.process_count() == 1:
        return file
    return file.with_name(f"{file.name}.{jax.process_index()}-of-{jax.process_count()}")
