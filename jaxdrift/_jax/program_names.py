"""Names for compiled programs, such that two programs of one name compute the same.

A program of our own parts is named by our source and its arguments' structure, which needs no
trace. One that holds a user's code is named by the operations that it traces to.
"""

import functools
import hashlib
import io
import os
import pickle
import platform
import sys
import types
from typing import Any

import jax
import jaxlib.version

from .._base.host import processor
from .._base.version import IMPORTED_AT
from .fingerprint import LIBRARIES, jaxpr_digest, source_files

# The modules of Python from which our classes and our libraries' classes are made.
_PYTHON = "abc", "_abc", "builtins", "collections", "_collections", "copyreg", "dataclasses", "enum"
_PYTHON += "functools", "nanobind", "reprlib", "types", "typing"
# The packages whose code is pinned down by our source and the versions in a name.
_KNOWN = {"jaxdrift", "jaxlib", *LIBRARIES, *_PYTHON}
# The prefixes of JAX's settings that change no program.
_IRRELEVANT = ("jax_compilation_cache", "jax_persistent_cache", "jax_log", "jax_explain")


class Unknown(Exception):
    """A value holds code that a name and a version do not pin down."""


def by_source(call: Any) -> str | None:
    """A program's name from our source, or None if the call holds any other code.

    The call consists of the function and of its arguments' structure.
    """
    if (source := source_digest()) is None:
        return None
    try:
        return _program_name(source, known_bytes(call))
    except Unknown:
        return None


def by_trace(traced: Any, text: str, options: Any) -> str:
    """A program's name from its lowered `text`, and from its trace, which has the large constants
    that the text may leave out.
    """
    return _program_name(text, jaxpr_digest(traced.jaxpr), options)


def known_bytes(value: Any) -> bytes:
    """The pickle of a value that is made of our own and our libraries' classes and functions."""
    pickler = _KnownPickler(buffer := io.BytesIO())
    pickler.fast = True  # equal values then give equal bytes, however their parts are shared
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise Unknown from error
    return buffer.getvalue()


class _KnownPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            parts = [*obj.__mro__, *(x for base in obj.__mro__ for x in vars(base).values())]
        else:
            parts = [obj]
        if not all(map(_is_known, parts)):
            raise Unknown
        return NotImplemented


def _is_known(part: Any) -> bool:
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
        digest, files = _first_reading()
        changed = max(max((found := file.stat()).st_ctime, found.st_mtime) for file in files)
    except (OSError, ValueError):
        return None
    return digest if changed < IMPORTED_AT else None


@functools.cache
def _first_reading() -> tuple[str, Any]:
    files = source_files()
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest(), files


def _program_name(*parts: Any) -> str:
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
