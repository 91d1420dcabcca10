"""Compiled programs on disk, where they wait for the next process.

Two programs of one name compute the same. A program of our own parts is named by our source and its
arguments' structure, which needs no trace. One that holds a user's code is named by the operations
that it traces to.

Whatever goes wrong here costs only time: a program that cannot be read is compiled again, and one
that cannot be written is forgotten when the process ends.
"""

import contextlib
import copyreg
import functools
import hashlib
import io
import math
import os
import pickle
import platform
import sys
import threading
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import platformdirs
from jax.experimental import serialize_executable
from jax.stages import Compiled, Traced

from .._base.atomic import replace_atomically
from .._base.host import processor
from .._base.version import IMPORTED_AT
from .fingerprint import LIBRARIES, jaxpr_digest

# The modules of Python from which our classes and our libraries' classes are made.
_PYTHON = "abc", "_abc", "builtins", "collections", "_collections", "copyreg", "dataclasses", "enum"
_PYTHON += "functools", "nanobind", "reprlib", "types", "typing"
# The packages whose code is pinned down by our source and the versions in a name.
_KNOWN = {"jaxdrift", "jaxlib", *LIBRARIES, *_PYTHON}
# The prefixes of JAX's settings that change no program.
_IRRELEVANT = ("jax_compilation_cache", "jax_persistent_cache", "jax_log", "jax_explain")

_LARGEST = 2**29  # bytes of the folder; some hundreds of programs
_SUFFIX = ".program"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WITHHOLDING = threading.RLock()  # since JAX's setting is one for all threads


class UnknownCode(Exception):
    """A value holds code that a name and a version do not pin down."""


def name_by_source(call: object) -> str | None:
    """A program's name from our source, or None if the call holds any other code.

    The call consists of the function and of its arguments' structure.
    """
    if (source := source_digest()) is None:
        return None
    try:
        return _program_name(source, known_bytes(call))
    except UnknownCode:
        return None


def name_by_trace(traced: Traced, text: str, options: object) -> str:
    """A program's name from its lowered `text`, and from its trace, which has the large constants
    that the text may leave out.
    """
    return _program_name(text, jaxpr_digest(traced.jaxpr), options)


def known_bytes(value: object) -> bytes:
    """The pickle of a value that is made of our own and our libraries' classes and functions."""
    pickler = _KnownPickler(buffer := io.BytesIO())
    pickler.fast = True  # equal values then give equal bytes, however their parts are shared
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UnknownCode from error
    return buffer.getvalue()


class _KnownPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type):
            parts = [*obj.__mro__, *(x for base in obj.__mro__ for x in vars(base).values())]
        else:
            parts = [obj]
        if not all(map(_is_known, parts)):
            raise UnknownCode
        return NotImplemented


def _is_known(part: object) -> bool:
    """Whether an object comes from one of the `_KNOWN` packages.

    A user's function never does, under any decorator or patched into one of our classes.
    """
    modules, inner = [type(part).__module__, getattr(part, "__module__", None)], []
    if isinstance(part, types.FunctionType):
        modules.append(part.__globals__.get("__name__"))
    if callable(part) or isinstance(part, property | classmethod):
        inner = [getattr(part, name, None) for name in ("__wrapped__", "__func__", "func", "fget")]
    packages = {x.partition(".")[0] for x in modules if isinstance(x, str)}
    return all(x in _KNOWN or x.startswith("namedtuple_") for x in packages) and all(
        _is_known(x) for x in inner if callable(x)
    )


def source_digest() -> str | None:
    """A digest of our files, or None if they are no longer those that this process has loaded."""
    try:
        digest, files = _read_source()
        changed = max(max((found := file.stat()).st_ctime, found.st_mtime) for file in files)
    except (OSError, ValueError):
        return None
    return digest if changed < IMPORTED_AT else None


@functools.cache
def _read_source() -> tuple[str, list[Path]]:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest(), files


def _program_name(*parts: object) -> str:
    """A hash of the parts, and of all else that decides what the compiler makes of a program."""
    settings = {k: x for k, x in jax.config.values.items() if not k.startswith(_IRRELEVANT)}
    flags = {k: x for k, x in os.environ.items() if k.startswith(("XLA_FLAGS", "EQX_"))}
    devices = [(x.client.platform_version, x.device_kind, x.id) for x in jax.local_devices()]
    software = [platform.python_version(), jaxlib.version.__version__, *map(_version, LIBRARIES)]
    whole = parts, sorted(settings.items()), sorted(flags.items()), devices, software, processor()
    return hashlib.sha256(repr(whole).encode()).hexdigest()


@functools.cache
def _version(library: str) -> str:
    from importlib.metadata import version

    return getattr(sys.modules.get(library), "__version__", None) or version(library)


def save(name: str, compiled: Compiled, skeleton: bytes | None) -> None:
    """Stores a program, with the pickled `Skeleton` of its result if there is one."""
    with contextlib.suppress(Exception):  # not every back end can do this
        used = {(x.platform, x.id) for each in compiled.output_shardings for x in each.device_set}
        _keep_default_layout()
        write(name, pickle.dumps((serialize_executable.serialize(compiled), used, skeleton)))


def load(name: str) -> tuple[Compiled, bytes | None] | None:
    """The program and the skeleton that were saved under that name, if they can be loaded."""
    if (data := read(name)) is None:
        return None
    _load_lapack()
    try:
        serialized, used, skeleton = pickle.loads(data)
        local = jax.local_devices(backend=min(used)[0])
        devices = [x for x in local if (x.platform, x.id) in used]
        compiled = serialize_executable.deserialize_and_load(
            *serialized, backend=devices[0].client, execution_devices=devices
        )
    except Exception:  # it is then compiled again, and replaced
        return None
    return compiled, skeleton


@functools.cache
def _keep_default_layout() -> None:
    """JAX 0.12 pickles this singleton as a copy. A loaded program's results would then have types
    that match those of no other array. So it is pickled by its name.
    """
    if repr(layout := getattr(jax.typeof(0.0), "layout", None)) == "AutoLayout":
        copyreg.pickle(type(layout), lambda _: "AutoLayout")


@functools.cache
def _load_lapack() -> None:
    """JAX loads LAPACK when it lowers a call to it, but a stored program is not lowered again."""
    jax.jit(jnp.linalg.cholesky).trace(np.eye(1)).lower(lowering_platforms=("cpu",))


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
            checksum, packed = file.read(_CHECKSUM_BYTES), file.read()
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
    packed = zlib.compress(data, zlib.Z_BEST_SPEED)
    with contextlib.suppress(OSError):
        with replace_atomically(place / (name + _SUFFIX)) as draft:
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
    """Deletes the least recently used programs, until the rest fit into the room."""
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
