"""The folder in which compiled programs wait for the next process.

Whatever goes wrong here costs only time: a program that cannot be read is compiled again, and one
that cannot be written is forgotten when the process ends.
"""

import contextlib
import hashlib
import math
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import platformdirs

from .._base.atomic import replacing

_LARGEST = 2**29  # bytes; some hundreds of programs
_SUFFIX = ".program"
_WITHHOLDING = threading.RLock()  # since JAX's setting is one for all threads


def folder() -> Path | None:
    """The folder for programs, or None if none are to be kept. JAX's cache settings decide."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"] or not _room():
        return None
    if (named := settings["jax_compilation_cache_dir"]) is None:
        default = platformdirs.user_cache_path("jaxdrift") / "programs"
        return default if default.is_absolute() else None  # a user without a home has none
    # An empty name turns JAX's cache off, and a bucket is for JAX alone to reach.
    return Path(named).expanduser() / "jaxdrift" if named and "://" not in str(named) else None


def read(name: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    path = place / (name + _SUFFIX)
    try:
        with path.open("rb") as file:
            # A program is code, so one that another user has put there must not run.
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, packed = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, packed):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return zlib.decompress(packed)


def write(name: str, data: bytes) -> None:
    if (place := folder()) is None:
        return
    packed = zlib.compress(data, 1)
    with contextlib.suppress(OSError):
        with replacing(place / (name + _SUFFIX)) as draft:
            draft.write_bytes(_checksum(name, packed) + packed)
            draft.chmod(0o600)
        _trim(place)


@contextlib.contextmanager
def withheld_from_jax() -> Iterator[None]:
    """Keeps what is compiled within it out of JAX's own cache, if the user has turned that on."""
    setting = "jax_persistent_cache_min_compile_time_secs"
    with _WITHHOLDING:
        before = jax.config.values[setting]
        jax.config.update(setting, math.inf)
        try:
            yield
        finally:
            jax.config.update(setting, before)


def _checksum(name: str, packed: bytes) -> bytes:
    return hashlib.sha256(name.encode() + packed).digest()


def _room() -> int:
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return _LARGEST if limit < 0 else limit


def _trim(place: Path) -> None:
    # Other processes may be doing the same, so any file can vanish at any moment.
    files = []
    for path in place.rglob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            files.append(((found := path.stat()).st_mtime, found.st_size, path))
    room = _room()
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
