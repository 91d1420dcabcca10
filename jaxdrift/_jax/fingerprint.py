"""Digests of values and of traces, by which programs and checkpoints are recognised.

Checkpoints and saved leaps hold these digests, so the bytes that enter one must not change.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Hashable, Iterable, MutableMapping
from enum import Enum
from typing import NamedTuple, NoReturn

import jax
import jax.core
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jaxtyping import ArrayLike

from .._base.checks import is_traced
from .jaxprs import interpret, is_call, operation, trace_of_callee, within

# With our own source, these decide what a function traces to.
LIBRARIES = "jax", "numpy", "scipy", "equinox", "diffrax", "optax", "optimistix", "lineax"
# The parameters of an operation that a digest reads in full, beside traces and tuples of these.
_COMMON, _NUMBERS = int | str | Enum | np.dtype, float | np.ndarray | np.generic
# Operations whose other parameters decide no number: the layout of a loop's or a message's
# arguments, and the functions of a random generator whose name stands beside them.
_WITH_IDLE_OBJECTS = "scan", "debug_print", "random_seed", "random_wrap"


def fingerprint(*trees: object) -> str:
    """A digest of the leaves of pytrees and of their paths, the same in every process."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(trees):
        digest.update(jax.tree_util.keystr(path).encode())
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type):
            digest.update(array_bytes(leaf))
        else:
            digest.update(re.sub(r" at 0x\w+", "", repr(leaf)).encode())
    return digest.hexdigest()


class Digest(NamedTuple):
    """What a trace computes. Two traces with equal digests can share a compiled program."""

    # A hash of the operations and of the numbers that they read, the same in every process.
    text: str
    # What the text leaves out: the inputs' types, and the objects among the operations' parameters,
    # such as callbacks and rules for derivatives. These can be compared only within one process.
    objects: Hashable


# The digests of the functions that a trace calls, since it may call each of them many times.
Cache = MutableMapping[Jaxpr, Digest]


def code_digest(jaxpr: Jaxpr) -> str:
    """A hash of all that a trace computes, apart from its callbacks' functions.

    An operation may hold numbers and code in an object of any class, as Lineax's solves do. A trace
    with such an operation is also known by the program that JAX would hand to the compiler.
    """
    text = jaxpr_digest(jaxpr)
    if not any(map(_is_opaque, within(*jaxpr.eqns))):
        return text
    inputs = ([x.aval for x in variables] for variables in (jaxpr.constvars, jaxpr.invars))
    function = jax.jit(lambda consts, arguments: jax.core.eval_jaxpr(jaxpr, consts, *arguments))
    return fingerprint(text, function.lower(*inputs).as_text())


def _is_opaque(equation: JaxprEqn) -> bool:
    """Whether the text of a `Digest` may leave out something that decides an equation's results."""
    is_callback = "callback" in equation.params  # see `callbacks`
    if is_call(equation) or is_callback or operation(equation) in _WITH_IDLE_OBJECTS:
        return False
    return not all(map(_is_readable, equation.params.values()))


def _is_readable(parameter: object) -> bool:
    if isinstance(parameter, tuple | list):
        return all(map(_is_readable, parameter))
    return isinstance(parameter, Jaxpr | _COMMON | _NUMBERS | None)


def jaxpr_digest(trace: Jaxpr) -> str:
    """The text of a trace's `Digest`, with its constants."""
    return _parameter_digest(trace, {}).text


def operations_digest(jaxpr: Jaxpr, cache: Cache) -> Digest:
    """The digest of a trace apart from the values of its own constants."""
    variables = [*jaxpr.constvars, *jaxpr.invars]
    text = hashlib.sha256()
    objects: list[Hashable] = [variable.aval for variable in variables]
    # A variable is known by its position in the trace, and a literal by its bytes.
    names = (b"%d," % i for i in itertools.count())

    def literal(value: ArrayLike, aval: jax.core.AbstractValue) -> bytes:
        objects.append(aval)
        return array_bytes(value)

    def rule(equation: JaxprEqn, inputs: list[bytes]) -> list[bytes]:
        params = [(key, _parameter_digest(x, cache)) for key, x in sorted(equation.params.items())]
        objects.append((equation.primitive, *params))
        if is_call(equation):
            description = _function_digest(*trace_of_callee(equation), cache).text
        else:
            description = [(key, digest.text) for key, digest in params]
        text.update(f"{operation(equation)}{description}".encode() + b"".join(inputs))
        return [next(names) for _ in equation.outvars]

    outputs = interpret(jaxpr, [next(names) for _ in variables], rule, literal)
    text.update(b"".join(outputs))
    # A set of one tuple, since a frozenset remembers its hash.
    return Digest(text.hexdigest(), frozenset([tuple(objects)]))


def _function_digest(jaxpr: Jaxpr, consts: Iterable[object], cache: Cache) -> Digest:
    if (digest := cache.get(jaxpr)) is None:
        digest = cache[jaxpr] = operations_digest(jaxpr, cache)
    return Digest(fingerprint(list(consts)) + digest.text, digest.objects)


def _parameter_digest(value: object, cache: Cache) -> Digest:
    if isinstance(value, Jaxpr):
        return _function_digest(value, value.consts, cache)
    if isinstance(value, tuple | list):
        parts = [_parameter_digest(x, cache) for x in value]
        return Digest(str([x.text for x in parts]), tuple(x.objects for x in parts))
    if isinstance(value, _COMMON):
        return _common_digest(value)
    is_plain = isinstance(value, _NUMBERS)
    return Digest(fingerprint(value) if is_plain else type(value).__name__, _hashable(value))


@functools.lru_cache(1024, typed=True)
def _common_digest(value: Hashable) -> Digest:
    """Most parameters of a trace are the same few flags, axes and types."""
    return Digest(fingerprint(value), value)


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return value


def array_bytes(array: ArrayLike) -> bytes:
    if is_traced(array):
        return b"traced"
    if isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{array.shape}".encode() + data


class Identity:
    """A key that compares an object by identity, and keeps it so that its address stays taken."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an object's identity means nothing to another process")
