"""Checks that a user's learner declares where its step jumps.

A jump between the quadrature's nodes would make the flow a staircase, whose derivatives are zero.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._averages.quadrature import places
from .._checks import is_traced
from .._core.step import Example
from .kinks import jumps
from .trials import Trial

_LINES = 4  # along each field, through random examples
_REACH = 8  # a jump further out has no weight


def check_borders(trial: Trial) -> None:
    now, (K, M) = trial.now, trial.now.shape
    counts = {"h": K, "b": M, "noise": now.noises}
    name = type(now).__name__
    entries = [f"{x}[{i}]" for x, count in counts.items() for i in range(count)]
    borders = now.borders(trial.state)
    if not isinstance(borders, list | tuple) or len(borders) not in (K + M, len(entries)):
        raise ValueError(f"{name}.borders must return a list with an entry for each of {entries}")

    is_quasi_random = now._takes_points(trial.state)

    def declared(j: int, y: np.ndarray) -> bool:
        """Whether y lies on a border of entry j or a later one."""
        own = (places(x, jnp.asarray(y[:i])) - y[i] for i, x in enumerate(borders) if i >= j)
        return not is_quasi_random and any(np.any(abs(x) < 1e-6) for x in own)

    clusters = len(now.mixture(trial.alpha).priors)
    points = np.random.default_rng(0).normal(size=(max(_LINES, clusters), len(entries)))
    if is_traced(now.learn(_example(now, jnp.asarray(points[0]), 0), trial.state, trial.alpha)):
        return  # it closes over a traced number
    lines = itertools.product(now._integrands(), enumerate(points), enumerate(entries))
    for method, (number, y), (j, entry) in lines:
        along = functools.partial(_along, method)
        for x in jumps((trial, y, j, np.int32(number % clusters)), along):
            if abs(x) < _REACH and not declared(j, np.where(np.arange(len(y)) == j, x, y)):
                why = (
                    "and quasi-random nodes, which six or more fields and noises take by default, "
                    "need it continuous; smooth it"
                    if is_quasi_random
                    else f"which {name}.borders does not declare; return such places from "
                    "borders(state)"
                )
                closed = ", or define closed-form averages" * (method == "learn")
                raise ValueError(
                    f"{name}.{'step' if method == 'learn' else method} jumps at {entry} = {x:.6g} "
                    f"in the example {entries} = {y.round(3).tolist()}, {why}{closed}. "
                    f"It was tried as {now} at {trial.state}"
                )


def _example(now: Any, y: Array, label: Any) -> Example:
    K, M = now.shape
    return Example(y[:K], y[K : K + M], jnp.asarray(label, np.int32), y[K + M :])


@functools.partial(jax.jit, static_argnums=0)
def _along(method: str, line: tuple[Trial, Array, Array, Array], values: Array) -> Array:
    """What that method gives for the example y, with entry j taking each of the values."""
    (now, state, alpha), y, j, label = line

    def one(value: Array) -> Array:
        found = getattr(now, method)(_example(now, y.at[j].set(value), label), state, alpha)
        return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(found)])

    return jax.vmap(one)(values)
