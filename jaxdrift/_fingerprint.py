"""Digests of values and of computations, which are the same in every process."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ._checks import is_traced

# With our own source, these decide what a function traces to.
LIBRARIES = "jax", "numpy", "scipy", "equinox", "diffrax", "optax", "optimistix", "lineax"


def source_files() -> list[Path]:
    return sorted(Path(__file__).parent.rglob("*.py"))


def fingerprint(*trees: Any) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(trees):
        digest.update(jax.tree_util.keystr(path).encode())
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type):
            digest.update(array_bytes(leaf))
        else:
            digest.update(re.sub(r" at 0x\w+", "", repr(leaf)).encode())
    return digest.hexdigest()


def computation(function: Callable[..., Any], *args: Any) -> str:
    """Of the operations that the function traces to now, with every number that it reads."""
    # A new lambda, since JAX remembers a function's trace.
    return jaxpr_digest(jax.make_jaxpr(lambda *args: function(*args))(*args))


def jaxpr_digest(trace: Any) -> str:
    known: dict[int, str] = {}

    def of_jaxpr(jaxpr: Any) -> str:
        digest = hashlib.sha256()
        places = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(variables: Any) -> None:
            for x in variables:
                digest.update(
                    array_bytes(x.val) if isinstance(x, core.Literal) else b"%d," % places[x]
                )

        for equation in jaxpr.eqns:
            params = [(name, of(value)) for name, value in sorted(equation.params.items())]
            digest.update(f"{equation.primitive.name}{params}".encode())
            read(equation.invars)
            for variable in equation.outvars:
                places[variable] = len(places)
        read(jaxpr.outvars)
        return digest.hexdigest()

    def of(value: Any) -> str:
        if hasattr(value, "eqns"):
            if id(value) not in known:
                consts = fingerprint(list(getattr(value, "consts", ())))
                known[id(value)] = consts + of_jaxpr(getattr(value, "jaxpr", value))
            return known[id(value)]
        if isinstance(value, tuple | list):
            return str([of(x) for x in value])
        plain = isinstance(value, int | float | str | np.dtype | np.ndarray | np.generic)
        return fingerprint(value) if plain else type(value).__name__

    return of(trace)


def array_bytes(array: Any) -> bytes:
    if is_traced(array):
        return b"traced"
    if isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"{array.dtype}{array.shape}".encode() + data
