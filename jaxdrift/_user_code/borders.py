"""Checks that a user's learner declares where its step jumps.

A jump between the quadrature's nodes would make the flow a staircase, whose derivatives are zero.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._averages.quadrature import places
from .._base.checks import is_traced
from .._core.orders import integrands, takes_points
from .._core.step import Example, Learner, inputs_of, loss_of, step_of
from .kinks import jumps
from .trials import Trial

_LINES = 4  # the number of random examples through which each field is scanned
_REACH = 8  # a jump at a larger field has no weight in a Gaussian average
_ON_BORDER = 1e-6  # a jump this close to a declared border is that border


def check_borders(trial: Trial) -> None:
    """Raises if the step or the loss jumps at a place that `borders` does not declare."""
    now, (K, M) = trial.now, trial.now.shape
    counts = {"h": K, "b": M, "noise": now.noises}
    name = type(now).__name__
    entries = [f"{x}[{i}]" for x, count in counts.items() for i in range(count)]
    borders = now.borders(trial.state)
    if not isinstance(borders, list | tuple) or len(borders) not in (K + M, len(entries)):
        raise ValueError(f"{name}.borders must return a list with an entry for each of {entries}")

    is_quasi_random = takes_points(now, trial.state)

    def declared(j: int, y: np.ndarray) -> bool:
        """Whether y lies on a border of entry j or a later one."""
        gaps = (places(x, jnp.asarray(y[:i])) - y[i] for i, x in enumerate(borders) if i >= j)
        return not is_quasi_random and any(np.any(abs(x) < _ON_BORDER) for x in gaps)

    clusters = len(inputs_of(now, trial.alpha).priors)
    points = np.random.default_rng(0).normal(size=(max(_LINES, clusters), len(entries)))
    if is_traced(step_of(now, _example(now, jnp.asarray(points[0]), 0), trial.state, trial.alpha)):
        return  # the step closes over a traced number, so its values are not known
    lines = itertools.product(integrands(now), enumerate(points), enumerate(entries))
    for method, (number, y), (j, entry) in lines:
        along = functools.partial(_along, method)
        line = trial, *map(jnp.asarray, (y, np.int32(j), np.int32(number % clusters)))
        for x in jumps(line, along):
            if abs(x) < _REACH and not declared(j, np.where(np.arange(len(y)) == j, x, y)):
                why = (
                    "and quasi-random nodes, which six or more fields and noises take by default, "
                    "need it continuous; smooth it"
                    if is_quasi_random
                    else f"which {name}.borders does not declare; return such places from "
                    "borders(state)"
                )
                closed = ", or define closed-form averages" if method == "step" else ""
                raise ValueError(
                    f"{name}.{method} jumps at {entry} = {x:.6g} "
                    f"in the example {entries} = {y.round(3).tolist()}, {why}{closed}. "
                    f"It was tried as {now} at {trial.state}"
                )


def _example(now: Learner, y: Array, label: ArrayLike) -> Example:
    K, M = now.shape
    return Example(y[:K], y[K : K + M], jnp.asarray(label, np.int32), y[K + M :])


@functools.partial(jax.jit, static_argnums=0)
def _along(method: str, line: tuple[Trial, Array, Array, Array], values: Array) -> Array:
    """The results of the step or the loss for the example y, as entry j runs through `values`."""
    (now, state, alpha), y, j, label = line

    def one(value: Array) -> Array:
        function = functools.partial(step_of if method == "step" else loss_of, now)
        found = function(_example(now, y.at[j].set(value), label), state, alpha)
        return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(found)])

    return jax.vmap(one)(values)
