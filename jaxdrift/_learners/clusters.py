"""What `Prototypes` and `Softmax` share: labelled clusters, and students of which the best wins."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages import orthants
from .._averages.guards import ratio
from .._base.checks import NONNEGATIVE, POSITIVE, NumbersLike, integer, is_list, one_each
from .._base.host import check_memory
from .._core.authorship import trusted
from .._core.fields import optional, real, static
from .._core.measure import for_any_state
from .._core.model import AbstractModel
from .._core.state import State, check_state
from .._core.step import Example, Inputs, check_keeps_inputs
from .._core.timeline import Requirement, Setting, not_all_zero
from .._jax.products import diagonal

# Two students have merged if their squared distance is below this share of their squared lengths.
_MERGED = 1e-15
_BYTES_AT_A_POINT = 16  # for each margin, which holds a draw and a chance
_CERTAIN = 1e6  # a margin that no input overcomes

CLUSTER_FIELDS = "clusters", "priors", "variances", "offset"


class Margins(NamedTuple):
    """For each of several contests, a student's margins d_j − d_k over all its rivals j.

    The student k wins where all its margins are positive.
    """

    z: Float[Array, "contests K-1"]  # the means, in units of the deviations
    r: Float[Array, "contests K-1 K-1"]  # the correlations
    scale: Float[Array, "contests K-1"]  # the reciprocals of the deviations


@trusted
class AbstractClassifier(AbstractModel):
    """Students with `labels`, on clusters N(offset · B_σ, variances[σ]) with the labels `clusters`.

    The student with the least d_k = bias_k − 2 h_k gives the answer.
    """

    labels: eqx.AbstractVar[tuple[int, ...]]  # pyright: ignore[reportGeneralTypeIssues]
    clusters: tuple[int, ...] = static()
    priors: tuple[Any, ...] | None = optional(None, NONNEGATIVE, several=True)
    variances: Any = real(POSITIVE, several=True)
    offset: Any = real(NONNEGATIVE)

    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {"class_errors": ("label",)}

    @abc.abstractmethod
    def _biases(self, state: State) -> Float[Array, " K"]: ...

    @property
    @abc.abstractmethod
    def _points_for_error(self) -> int:
        """The number of quasi-random points for each orthant of the error, with many students."""

    def _store_clusters(
        self,
        clusters: Sequence[int],
        priors: Sequence[Setting] | NumbersLike | None,
        variances: Setting | Sequence[Setting],
        offset: Setting,
    ) -> None:
        self.clusters, self.offset = checked_labels("clusters", clusters), offset
        for_each = functools.partial(one_each, count=len(self.clusters), things="clusters")
        self.priors = priors if priors is None else for_each("priors", priors)
        self.variances = for_each("variances", variances) if is_list(variances) else variances

    def _requirements(self) -> Iterator[Requirement]:
        yield from super()._requirements()
        if self.priors is not None:
            yield not_all_zero("priors", self.priors)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels), len(self.clusters)

    @property
    def _has_many_students(self) -> bool:
        return len(self.labels) - 1 > orthants.EXACT

    def inputs(self, alpha: ArrayLike = 0) -> Inputs:
        return self._clusters(alpha)

    def _clusters(self, alpha: ArrayLike) -> Inputs:
        now, M = self.at(alpha), len(self.clusters)
        means = now.offset * jnp.eye(M, dtype=now.offset.dtype)
        priors = jnp.ones(M, means.dtype) if now.priors is None else jnp.stack(now.priors)
        variances = jnp.broadcast_to(jnp.asarray(now.variances), M)
        return Inputs(priors / jnp.sum(priors), means, variances)

    def target(self, example: Example, alpha: ArrayLike = 0) -> Array:
        return entry(self.clusters, example.label == np.arange(len(self.clusters)))

    def predict(self, example: Example, state: State, alpha: ArrayLike = 0) -> Array:
        """The label of the student that `_wins`, in a time that grows only as K."""
        d = self._biases(state) - 2 * example.h
        least, label = d[0], jnp.int32(self.labels[0])
        for k in range(1, len(d)):
            label = jnp.where(d[k] < least, np.int32(self.labels[k]), label)
            least = jnp.minimum(d[k], least)
        return label

    def _wins(self, example: Example, state: State) -> Array:
        """Whether each student wins. A tie goes to the first, so that identical prototypes part,
        as they do in the flow.
        """
        d = self._biases(state) - 2 * example.h
        beaten = jnp.where(np.tri(len(d), k=-1, dtype=bool), d <= d[:, None], d < d[:, None])
        return jnp.sum(beaten.astype(d.dtype), axis=1) == 0

    @for_any_state
    def error(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return jnp.sum(self._clusters(alpha).priors * self._cluster_errors(state, alpha))

    @for_any_state
    def observables(self, state: State, alpha: ArrayLike = 0) -> dict[str, Array]:
        """`class_errors` has an entry for each of the clusters' labels, in rising order."""
        return self._observe(self._cluster_errors(state, alpha), state, alpha)

    def _error_and_observables(
        self, state: State, alpha: ArrayLike
    ) -> tuple[Array, dict[str, Array]]:
        errors = self._cluster_errors(state, alpha)
        return jnp.sum(self._clusters(alpha).priors * errors), self._observe(errors, state, alpha)

    def _observe(
        self, errors: Float[Array, " M"], state: State, alpha: ArrayLike
    ) -> dict[str, Array]:
        """The observables, given each cluster's error."""
        members = np.unique(self.clusters)[:, None] == self.clusters
        weights = jnp.where(members, self._clusters(alpha).priors, 0)
        totals = jnp.sum(weights, axis=1, keepdims=True)
        # The clusters of a label that never occurs count alike.
        shares = jnp.where(totals > 0, ratio(weights, totals), members / members.sum(1)[:, None])
        return {"class_errors": jnp.sum(shares * errors, axis=1)}

    def _cluster_errors(self, state: State, alpha: ArrayLike) -> Float[Array, " M"]:
        check_keeps_inputs(self)
        # Unlike one less the chance of being right, this keeps the digits of a small error.
        clusters, wrong = np.nonzero(~self._is_right)
        wins = self._chances_to_win(state, alpha, clusters, wrong, self._points_for_error)
        return jnp.sum((np.arange(len(self.clusters))[:, None] == clusters) * wins, axis=1)

    def _chances_to_win(
        self,
        state: State,
        alpha: ArrayLike,
        clusters: np.ndarray,
        students: np.ndarray,
        points: int,
    ) -> Float[Array, " contests"]:
        """The chance that each of those students wins, for an input from the cluster beside it."""
        self._check_contests_fit(len(clusters), points)
        z, r, _ = self._margins(state, alpha, clusters, students[:, None])
        return orthants.probabilities(z, r, points)

    def _margins(
        self, state: State, alpha: ArrayLike, clusters: np.ndarray, leaders: np.ndarray
    ) -> Margins:
        """The margins in one contest for each entry of `clusters`. Its row of `leaders` has the
        student, and then any rivals that must come first.
        """
        check_state(self.shape, state)
        (_, means, v), K = self._clusters(alpha), len(self.labels)
        distances = self._biases(state) - 2 * jnp.sum(means[:, None] * state.R, axis=2)
        ranking, C = self._rank_students(clusters, leaders), state.covariance[:K, :K]
        return _find_margins(clusters, ranking, distances, v, C, state.thresholds)

    def _rank_students(self, clusters: np.ndarray, leaders: np.ndarray) -> np.ndarray:
        """For each contest its leaders, the students with the cluster's label, and the others.

        Those with the label are the hardest to beat, so quasi-random points take them early.
        """
        ranks = np.where(self._is_right[clusters], 0, 1)
        np.put_along_axis(ranks, leaders, np.arange(-leaders.shape[1], 0), axis=1)
        return np.argsort(ranks, axis=1, kind="stable")

    def _check_contests_fit(self, count: int, points: int) -> None:
        """Tracing too many contests would take minutes before any refusal."""
        if self._has_many_students:
            needed = _BYTES_AT_A_POINT * count * (len(self.labels) - 1) * points
            what = f"the averages of {len(self.labels):,} students with labels"
            check_memory(what, needed, "use fewer labels or clusters, or lower order")

    @property
    def _is_right(self) -> np.ndarray:
        """Whether each student has each cluster's label, on the axes (cluster, student)."""
        return np.array(self.clusters)[:, None] == self.labels


def _find_margins(
    clusters: np.ndarray,
    ranking: np.ndarray,
    distances: Float[Array, "M K"],
    variances: Float[Array, " M"],
    C: Float[Array, "K K"],
    thresholds: Float[Array, " K"] | None,
) -> Margins:
    """The margins, from the students' mean d in each cluster and the covariance of their fields.

    Each contest has a cluster, and a row of `ranking` with the student and then its rivals. Merged
    students tie, and win equally often, unless their thresholds differ.
    """
    K = len(C)
    ranked = C[ranking[:, :, None], ranking[:, None]]
    rows = ranked[:, 1:] - ranked[:, :1]
    between = rows[:, :, 1:] - rows[:, :, :1]

    lengths = diagonal(C)[ranking]
    merged = jnp.diagonal(between, 0, 1, 2) <= _MERGED * (lengths[:, 1:] + lengths[:, :1])
    ties = (merged[:, :, None] & merged[:, None]) * (1 + np.eye(K - 1))
    between = jnp.where(merged[:, :, None] | merged[:, None], ties, between)
    k, j = ranking[:, :1], ranking[:, 1:]
    lead = 0 if thresholds is None else _CERTAIN * jnp.sign(thresholds[j] - thresholds[k])

    distances = distances[clusters[:, None], ranking]
    mean = jnp.where(merged, lead, distances[:, 1:] - distances[:, :1])
    covariance = 4 * variances[clusters, None, None] * between
    z, r, scale = jax.vmap(orthants.standardise)(mean, covariance)
    return Margins(z, r, jnp.where(merged, 0, scale))


def entry(labels: Sequence[int] | np.ndarray, is_chosen: Array) -> Array:
    """The one label that is chosen. Unlike indexing, a sum vectorises over the runs."""
    return jnp.sum(jnp.where(is_chosen, np.array(labels, np.int32), 0), dtype=np.int32)


def checked_labels(name: str, values: object) -> tuple[int, ...]:
    if not is_list(values) or not len(values):
        raise ValueError(
            f"{name} must be a list of one or more labels, like (0, 1), got {values!r}"
        )
    return tuple(integer(f"each of {name}", x, -(2**31), 2**31 - 1) for x in values)
