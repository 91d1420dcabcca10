"""What a `Replay` holds of its learner and its rows, so that a later one goes on exactly."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.optax_steps import OptaxState
from .._core.scaling import Scaling
from .baselines import Totals


class Learnt(NamedTuple):
    # The students and an optimiser's vectors; the first K predict.
    vectors: Float[Array, "rows width"]
    extras: dict[str, Array]
    # The largest squared length of a row, a target or a first student, which judges divergence.
    size: Float[Array, ""]
    optax_state: OptaxState | None = None


class Bookmark(NamedTuple):
    """A replay's state after its last row. A file of format 3 may lack `scaling`, and has no
    `totals`. Those then count from the next row on.
    """

    learnt: Learnt
    scaling: Scaling | None
    visited: Int[Array | np.ndarray, ""]
    seed: Int[Array, ""]
    latest: Float[Array | np.ndarray, ""]  # the target that was learnt last, or NaN
    # The scaled rows that were predicted and are not yet learnt, and their targets.
    waiting_inputs: Float[Array | np.ndarray, "waiting width"]
    waiting_targets: Float[Array | np.ndarray, " waiting"]
    totals: Totals | None = None  # of the targets that were learnt


class EachRow(NamedTuple):
    """A label stands as its index among the sorted labels. What a learner lacks is None."""

    targets: Float[Array | np.ndarray, " rows"]
    predictions: Float[Array | np.ndarray, " rows"] | None
    losses: Float[Array | np.ndarray, " rows"] | None
    # The targets before these rows, from the one that was learnt last.
    earlier: Float[Array | np.ndarray, " waiting+1"]
    totals: Totals | None = None  # of the targets that were learnt before these rows


@jax.tree_util.register_pytree_node_class
class Deferred:
    """An `EachRow` that is worked out when it is used. `jit` drops what a caller leaves unused, but
    `vmap` alone would keep a number for each row and setting.
    """

    def __init__(self, compute: Callable[[], EachRow]) -> None:
        self.compute = compute

    def tree_flatten(self) -> tuple[EachRow, None]:
        return self.compute(), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Iterable[Array]) -> EachRow:
        return EachRow(*parts)
