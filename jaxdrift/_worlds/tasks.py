"""Several tasks, which a learner meets one after another or mixed."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._base.checks import NONNEGATIVE, NumbersLike, flag, is_list
from .._core import overlap_matrices
from .._core.authorship import trusted
from .._core.fields import real, static
from .._core.parts import AbstractTasks, extremes
from .._core.timeline import Requirement, Setting, not_all_zero


@trusted
class Tasks(AbstractTasks):
    """A set of teachers for each of the `weights`, which are numbers or schedules.

    Scaled to sum to 1, the weights are the chances that an example is that task's. `similarity` is
    the overlap of a unit teacher with its counterpart in another task: one number, or a matrix.
    With `heads=True` each task has its own copy of the extras, such as the readout.

    >>> first, second = jd.schedules.steps([100], [1, 0]), jd.schedules.steps([100], [0, 1])
    >>> model = jd.SCM(eta=0.8, tasks=Tasks([first, second], similarity=0.5))
    >>> jd.integrate(model, [100, 200]).task_errors.shape
    (2, 2)
    """

    weights: tuple[Any, ...] = real(NONNEGATIVE, several=True)
    similarity: Any = real(lambda tasks: overlap_matrices.common_overlaps(tasks.count), matrix=True)
    heads: bool = static()

    def __init__(
        self,
        weights: Sequence[Setting] | NumbersLike,
        similarity: Setting | NumbersLike = 0,
        heads: bool = False,
    ) -> None:
        if not is_list(weights) or not len(weights):
            raise ValueError(
                f"weights must be a list with a number or a schedule for each task, got {weights!r}"
            )
        self.weights, self.similarity, self.heads = tuple(weights), similarity, flag("heads", heads)

    @property
    def count(self) -> int:
        return len(self.weights)

    def chances(self) -> Float[Array, " tasks"]:
        weights = jnp.stack(self.weights)
        return weights / jnp.sum(weights)

    def mix(self) -> Float[Array, "tasks tasks"]:
        return overlap_matrices.symmetric_root(self.similarity, self.count)

    def edges(self) -> list[tuple[Array, Any]]:
        singular = overlap_matrices.is_singular(extremes(self.similarity), self.count)
        return [(singular, self.similarity)]

    def _requirements(self) -> Iterator[Requirement]:
        yield not_all_zero("the tasks' weights", self.weights)
        yield from overlap_matrices.requirements("similarity", self.similarity, self.count, True)
