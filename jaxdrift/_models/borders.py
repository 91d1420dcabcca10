"""Checks that a user's learner declares where its step jumps.

A jump between the quadrature's nodes would make the flow a staircase, whose derivatives are zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks import is_traced
from .kinks import jumps
from .quadrature import places
from .step import Example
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

    def declared(j: int, y: np.ndarray) -> bool:
        """Whether y lies on a border of entry j or a later one."""
        own = (places(x, jnp.asarray(y[:i])) - y[i] for i, x in enumerate(borders) if i >= j)
        return any(np.any(abs(x) < 1e-6) for x in own)

    clusters = len(now.mixture(trial.alpha).priors)
    points = np.random.default_rng(0).normal(size=(max(_LINES, clusters), len(entries)))
    if is_traced(now.learn(_example(now, jnp.asarray(points[0]), 0), trial.state, trial.alpha)):
        return  # it closes over a traced number
    for number, y in enumerate(points):
        for j, entry in enumerate(entries):
            for x in jumps((trial, y, j, np.int32(number % clusters)), _steps_along):
                if abs(x) < _REACH and not declared(j, np.where(np.arange(len(y)) == j, x, y)):
                    raise ValueError(
                        f"{name}.step jumps at {entry} = {x:.6g} in the example {entries} = "
                        f"{y.round(3).tolist()}, which {name}.borders does not declare; return "
                        "such places from borders(state), or define closed-form averages. It was "
                        f"tried as {now} at {trial.state}"
                    )


def _example(now: Any, y: Array, label: Any) -> Example:
    K, M = now.shape
    return Example(y[:K], y[K : K + M], jnp.asarray(label, np.int32), y[K + M :])


@jax.jit
def _steps_along(line: tuple[Trial, Array, Array, Array], values: Array) -> Array:
    """The steps for the example y, with entry j taking each of the values."""
    (now, state, alpha), y, j, label = line

    def one(value: Array) -> Array:
        step = now.learn(_example(now, y.at[j].set(value), label), state, alpha)
        return jnp.concatenate(jax.tree.leaves(step))

    return jax.vmap(one)(values)
