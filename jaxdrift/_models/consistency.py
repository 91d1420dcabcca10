"""Checks that a user's learner gets the averages of its own step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .kinks import jumps
from .quadrature import places, scattered
from .state import State, show
from .step import Averages, Example

# The kinds of model that have passed.
_COMPARED: set[Any] = set()


def check_averages(model: Any) -> None:
    """Closed forms must be those of the model's own step, or theory and runs would differ."""
    name, classes = type(model).__name__, type(model).__mro__
    owners = [i for i, kind in enumerate(classes) if "averages" in vars(kind)]
    if type(model).averages is classes[owners[-1]].averages:
        return _check_borders(model)
    for method in "step", "target", "inputs":
        if any(method in vars(kind) for kind in classes[: owners[0]]):
            raise TypeError(
                f"{name} changes {method} but inherits closed-form averages for another; define "
                "averages too, or write averages = jaxdrift.AbstractModel.averages in the class"
            )
    if (structure := jax.tree.structure(model)) in _COMPARED:
        return
    (K, M), extras = model.shape, model.start().extras
    W = np.random.default_rng(0).normal(size=(K, K + M)) / np.sqrt(K + M)
    closed, sampled = _both_averages(model.at(0.0), State(W[:, :M], W @ W.T, **extras))
    size = max(np.max(abs(x)) for x in jax.tree.leaves(sampled))
    ours = closed._asdict() | (closed.extras or {})
    for part, expected in (sampled._asdict() | sampled.extras).items():
        if part == "extras" or ours.get(part, 0) is None:
            continue
        if not np.max(abs(ours.get(part, 0) - expected)) <= 0.02 * size + 1e-12:
            raise ValueError(
                f"{name}.averages gives {part} = {show(ours.get(part, 0))} at a trial state, but "
                f"the average of its step is {show(expected)}"
            )
    _COMPARED.add(structure)


def _check_borders(model: Any) -> None:
    """A jump between the nodes would make the flow a staircase, whose derivatives are zero."""
    if (structure := jax.tree.structure(model)) in _COMPARED:
        return
    name, (K, M), now = type(model).__name__, model.shape, model.at(0.0)
    start, n = now.start(), K + M + model.noises
    names = [
        f"{x}[{i}]"
        for x, count in (("h", K), ("b", M), ("noise", model.noises))
        for i in range(count)
    ]
    borders = now.borders(start)
    if not isinstance(borders, list | tuple) or len(borders) not in (K + M, n):
        raise ValueError(f"{name}.borders must return a list with an entry for each of {names}")

    @jax.jit
    def along(base: tuple[Any, Any, Any], x: Any) -> Any:
        def one(x: Any) -> Any:
            y = base[0].at[base[1]].set(x)
            step = now.learn(Example(y[:K], y[K : K + M], base[2], y[K + M :]), start, 0.0)
            return jnp.concatenate(jax.tree.leaves(step))

        return jax.vmap(one)(x)

    def known(j: int, y: np.ndarray) -> bool:
        """Whether y lies on a border of entry j or a later one."""
        own = (places(x, jnp.asarray(y[:i])) - y[i] for i, x in enumerate(borders) if i >= j)
        return any(np.any(abs(x) < 1e-6) for x in own)

    for trial, y in enumerate(np.random.default_rng(0).normal(size=(6, n))):
        label = np.int32(trial % len(now.mixture().priors))
        for j in range(n):
            for x in jumps((jnp.asarray(y), j, label), along):
                if abs(x) < 8 and not known(j, np.where(np.arange(n) == j, x, y)):
                    raise ValueError(
                        f"{name}.step jumps at {names[j]} = {x:.6g} in the example {names} = "
                        f"{y.round(3).tolist()}, which {name}.borders does not declare; return "
                        "such places from borders(state), or define closed-form averages"
                    )
    _COMPARED.add(structure)


@jax.jit
def _both_averages(now: Any, state: State) -> tuple[Averages, Averages]:
    return Averages(*now.averages(state, 0.0)), now.averaged(state, 0.0, 2**16, scattered)
