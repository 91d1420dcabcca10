"""Refuses a user's drift for which the theory and the engines would not agree."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike

from .._core.bands import Tracked
from .._core.functions import traced_shape
from .._core.moves import Move, fresh_variances, gram_change
from .._core.parts import Surroundings
from .._core.state import show
from .._core.step import Learner
from .._core.world import diffusing_rows, layout_of
from .part_checks import SHORT_STEP, check_continuous, differs
from .trials import Trial

_AMOUNTS = 1e-4, 0.02  # δ/N, at which the frame must stay orthonormal


def check_interface(now: Learner) -> None:
    """Checks the drift's names and shapes, which all other code takes for granted."""
    drift, name = now.drift, type(now.drift).__name__
    if not isinstance(drift.blocks, tuple) or drift.diffusing not in range(len(drift.blocks) + 1):
        raise ValueError(
            f"{name}.blocks must be a tuple of names, and diffusing a number of those blocks, got "
            f"{drift.blocks!r} and {drift.diffusing!r}"
        )
    if traced_shape(f"{name}.mix must be a method that", drift.mix).shape != (len(drift.blocks),):
        raise ValueError(f"{name}.mix must return a number for each of the blocks {drift.blocks}")

    def move(amount: ArrayLike) -> Any:
        found = drift.move(amount, _surroundings(now))
        if not isinstance(found, Move):
            return None
        return Move(*(None if x is None else jnp.asarray(x) for x in found))

    found = traced_shape(f"{name}.move must be a method that", move, 0.1, array=False)
    if not isinstance(found, Move):
        raise TypeError(f"{name}.move must return a jaxdrift.Move")
    rows, learner = layout_of(now).frame, layout_of(now).rows
    for part, allowed, why in [
        ("own", [(), (rows,), (rows, rows)], ""),
        ("others", [None, *[(rows, learner)] * drift.reacts], f"reacts = {drift.reacts}"),
        ("fresh", [(), (rows,)] if drift.diffusing else [None], f"diffusing = {drift.diffusing}"),
    ]:
        if (shape := getattr(getattr(found, part), "shape", None)) not in allowed:
            if allowed == [None]:
                needed = "reacts = True" if part == "others" else "diffusing = 1"
                raise ValueError(f"{name}.move gives {part}, for which the class needs {needed}")
            raise ValueError(
                f"{name}.move must give {part} the shape {' or '.join(map(str, allowed))}"
                f"{why and f', as {why}'}, got {shape}"
            )


def check_behaviour(trial: Trial) -> None:
    now, drift = trial.now, trial.now.drift
    name, around = type(drift).__name__, _surroundings(now)
    if differs(jnp.sum(jnp.asarray(drift.mix()) ** 2), 1):
        raise ValueError(f"the squares of {name}.mix must sum to 1, got {show(drift.mix())}")

    def move(amount: ArrayLike) -> Move:
        return jax.tree.map(lambda x: jnp.asarray(x, float), drift.move(amount, around))

    rate = jax.jvp(move, (jnp.zeros(()),), (jnp.ones(()),))[1]
    short = SHORT_STEP / (1 + max(jnp.max(abs(x)) for x in jax.tree.leaves(rate)))
    if differs(ravel_pytree(move(short))[0] / short, ravel_pytree(rate)[0], 1e-3):
        raise ValueError(
            f"{name}.move must vanish in proportion to the amount δ/N, or it has no limit for N → ∞"
        )
    # The engines re-orthonormalise after a drift that reacts, so only its first order is checked.
    moves = [rate] if drift.reacts else [move(short * x / SHORT_STEP) for x in _AMOUNTS]
    for one in moves:
        _check_orthonormal(now, one, around, is_rate=one is rate)
    check_continuous(drift, "move", lambda part: lambda x: part.move(x, around), 0.1)
    check_continuous(drift, "mix", lambda part: part.mix)


def _check_orthonormal(now: Learner, move: Move, around: Surroundings, is_rate: bool) -> None:
    name, rows = type(now.drift).__name__, around.rows
    fresh = fresh_variances(move, diffusing_rows(now), rows)
    # A reacting drift may never meet these made-up students, so the flow watches its sign.
    is_negative = jnp.any(fresh < 0) and not now.drift.reacts
    if is_negative or (np.shape(move.fresh) and differs(fresh, move.fresh)):
        raise ValueError(
            f"{name}.move must give a fresh of at least 0, and of 0 beyond the first "
            f"{diffusing_rows(now)} rows, which diffuse; got {show(move.fresh)}"
        )
    R = around.state().R if now.drift.reacts else jnp.zeros((1, rows))
    if not jnp.max(abs(change := gram_change(move, diffusing_rows(now), R, is_rate))) <= 1e-9:
        raise ValueError(
            f"{name}.move must keep the frame orthonormal, as Move.random_turn and a rotation do, "
            f"but changes the frame's overlaps by {show(change)} times the move's size. For "
            "teachers of other lengths or angles, use teacher_overlaps"
        )


def _surroundings(now: Learner) -> Surroundings:
    """Students in a generic position, at which a drift may look only if it says that it reacts."""
    layout, drift = layout_of(now), now.drift
    W = np.random.default_rng(0).normal(size=(layout.rows, layout.tracked)) / layout.tracked**0.5
    state = Tracked.of(jnp.asarray(W[:, : layout.frame]), jnp.asarray(W @ W.T), {})

    def refuse(*_: object) -> NoReturn:
        raise ValueError(f"{type(drift).__name__} looks at the students, so it needs reacts = True")

    if not drift.reacts:
        return Surroundings(layout.frame, refuse, refuse)
    return Surroundings(layout.frame, lambda: state, lambda R: jnp.sum(jnp.sin(R + 1)))
