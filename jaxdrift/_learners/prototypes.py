"""Any number of labelled prototypes, of which the nearest one learns."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages import orthants
from .._averages.guards import ratio
from .._base.checks import NONNEGATIVE, POSITIVE, choice, integer, is_list, one_each, warn
from .._core.authorship import overrides
from .._core.bands import Tracked
from .._core.details import Details, Quadrature
from .._core.fields import optional, part, real, static
from .._core.functions import Name
from .._core.measure import for_any_state
from .._core.model import AbstractModel
from .._core.state import State, check_state
from .._core.step import Averages, Example, Inputs, MeanStep, Step
from .._core.timeline import Requirement, not_all_zero

# The winner's f if it has the example's label, and if it has another.
_RULES = {"lvq1": (1, -1), "lvq+": (1, 0), "vq": (1, 1)}
_POINTS = 2**10
_LEANING = 0.01  # the default start's asymmetry
# Two prototypes have merged if their squared distance is below this share of their squared lengths.
_MERGED = 1e-15


class Prototypes(Details, AbstractModel):
    """Prototypes with `labels`, on clusters N(offset · B_σ, variances[σ]) whose labels are listed
    in `clusters`. The prototype nearest to an input classifies it, and learns from it.

    Labels are integers. `priors` are scaled to sum to 1, and are equal by default. `variances` is
    one number, or one for each cluster. `rule` is "lvq1", "lvq+" or "vq". The default start is
    Q = I and R = 0, except that prototypes which share a label lean slightly towards its clusters.

    Up to four prototypes the averages are exact. With more they are means over `order`
    quasi-random points. The other arguments are those of `LVQ`.

    >>> model = Prototypes(eta=0.5, delta=0.02, labels=(0, 0, 1), variances=(1, 0.25))
    >>> round(float(jd.asymptote(model).error), 8)
    0.1645823
    """

    labels: tuple[int, ...] = static()
    clusters: tuple[int, ...] = static()
    priors: tuple[Any, ...] | None = optional(None, NONNEGATIVE, several=True)
    variances: Any = real(POSITIVE, several=True)
    offset: Any = real(NONNEGATIVE)
    rule: Any = part()

    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {"class_errors": ("label",)}

    def __init__(
        self,
        eta: Any,
        *,
        labels: Any = (0, 1),
        clusters: Any = (0, 1),
        priors: Any = None,
        variances: Any = 0.5,
        offset: Any = 1,
        rule: Any = "lvq1",
        delta: Any = 0,
        gamma: Any = 0,
        switches: Any = (),
        order: int | None = None,
        drift: Any = "random",
        teacher_overlaps: Any = None,
        tasks: Any = None,
        optimizer: Any = None,
        spectrum: Any = None,
    ) -> None:
        self.drift, self.teacher_overlaps, self.tasks = drift, teacher_overlaps, tasks
        self.optimizer, self.spectrum = optimizer, spectrum
        self.eta, self.delta, self.gamma, self.switches = eta, delta, gamma, switches
        self.labels, self.clusters = _labels("labels", labels), _labels("clusters", clusters)
        M = len(self.clusters)
        self.priors = priors if priors is None else one_each("priors", priors, M, "clusters")
        self.variances = (
            one_each("variances", variances, M, "clusters") if is_list(variances) else variances
        )
        self.offset, self.rule = offset, Name(choice("rule", rule, _RULES))
        if rule != "vq" and (strays := set(self.labels) - set(self.clusters)):
            warn(f"no cluster has the label {min(strays)}, as clusters = {self.clusters}")
        self.order = order if order is None else integer("order", order, 16)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.labels), len(self.clusters)

    def start(self) -> State:
        R = np.zeros(self.shape)
        for k, label in enumerate(self.labels):
            if self.labels.count(label) > 1:
                homes = np.flatnonzero(self._is_right[:, k] | (label not in self.clusters))
                rank = self.labels[:k].count(label)
                R[k, homes[rank % len(homes)]] = _LEANING * (1 + rank) / self.labels.count(label)
        return State(R, np.eye(len(R)))

    def _starts_too_symmetric(self) -> bool:
        return self.rule == "vq"

    def _quadrature(self, state: State | Tracked) -> Quadrature | None:
        is_exact = len(self.labels) - 1 <= orthants.EXACT
        return None if is_exact else Quadrature(self._points, takes_points=True)

    def _kind_of_averages(self) -> tuple[str, int]:
        return "orthants", self._points if len(self.labels) - 1 > orthants.EXACT else orthants.NODES

    def _extras(self) -> tuple[dict[str, Any], Collection[str]] | None:
        return None if overrides(self, "start") else ({}, ())

    def _most_affordable_order(self) -> int:
        return 64 * _POINTS

    def inputs(self, alpha: Any = 0) -> Inputs:
        now, M = self.at(alpha), len(self.clusters)
        means = now.offset * jnp.eye(M, dtype=now.offset.dtype)
        priors = jnp.ones(M, means.dtype) if now.priors is None else jnp.stack(now.priors)
        return Inputs(
            priors / jnp.sum(priors), means, jnp.broadcast_to(jnp.asarray(now.variances), M)
        )

    def target(self, example: Example, alpha: Any = 0) -> Array:
        return jnp.asarray(self.clusters, np.int32)[example.label]

    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        f = self._for_winner(self._f, example, state)
        return Step(a=f, c=f)

    def loss(self, example: Example, state: State, alpha: Any = 0) -> Float[Array, ""]:
        """1 for a wrong label, and else 0."""
        return jnp.sum(self._for_winner(~self._is_right, example, state))

    def borders(self, state: State) -> list[Any]:
        """A prototype begins to win where it is as near as the nearest of the earlier ones."""
        lengths = jnp.diagonal(state.Q)

        def border(k: int, h: Array) -> Array:
            return (lengths[k] - jnp.min(lengths[:k] - 2 * h)) / 2

        later = [functools.partial(border, k) for k in range(1, len(lengths))]
        return [(), *later, *[()] * len(self.clusters)]

    @for_any_state
    def averages(self, state: State, alpha: Any = 0) -> Averages:
        return self._exact_step(state, alpha).averages(state)

    def _exact_step(self, state: State, alpha: Any) -> MeanStep:
        (p, means, v), f, K = self.inputs(alpha), self._f, len(self.labels)
        z, r, scale = self._margins(state, alpha)
        wins, slopes = (self._for_each(x, z, r) for x in (orthants.probability, orthants.slopes))
        # Prototype k's margin over j gains 2 (h_k − h_j).
        pushes = jnp.sum((p * v)[:, None, None] * f[..., None] * slopes * scale, axis=0)
        apart = np.eye(K)[:, None] - np.eye(K)[orthants.others(K)]
        on_students, mean = 2 * jnp.sum(pushes[..., None] * apart, axis=1), p[:, None] * f * wins
        on_teachers = jnp.sum(mean[..., None] * means[:, None], axis=0)
        aa = jnp.diag(jnp.sum(v[:, None] * f * mean, axis=0))
        G = jnp.hstack([on_students, on_teachers])
        return MeanStep(G, jnp.sum(mean, axis=0), aa, on_means=on_teachers)

    @for_any_state
    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        return self._exact_loss(state, alpha)

    def _exact_loss(self, state: State, alpha: Any) -> Float[Array, ""]:
        return jnp.sum(self.inputs(alpha).priors * self._cluster_errors(state, alpha))

    @for_any_state
    def observables(self, state: State, alpha: Any = 0) -> dict[str, Array]:
        """`class_errors` has an entry for each of the clusters' labels, in rising order."""
        members = np.unique(self.clusters)[:, None] == self.clusters
        weights = jnp.where(members, self.inputs(alpha).priors, 0)
        totals = jnp.sum(weights, axis=1, keepdims=True)
        # The clusters of a label that never occurs count alike.
        shares = jnp.where(totals > 0, ratio(weights, totals), members / members.sum(1)[:, None])
        return {"class_errors": jnp.sum(shares * self._cluster_errors(state, alpha), axis=1)}

    def _cluster_errors(self, state: State, alpha: Any) -> Float[Array, " M"]:
        wins = self._for_each(orthants.probability, *self._margins(state, alpha)[:2])
        return jnp.sum(~self._is_right * wins, axis=1)

    def _margins(self, state: State, alpha: Any) -> tuple[Array, Array, Array]:
        """The standardised means, correlations and reciprocal deviations of the margins d_j − d_k.

        The axes are (cluster, k, j). Prototype k wins where all its margins are positive. Merged
        prototypes tie, and win equally often.
        """
        check_state(self, state)
        (_, means, v), C, K = self.inputs(alpha), state.covariance, len(self.labels)
        k, j = np.arange(K)[:, None], orthants.others(K)
        distances = jnp.diagonal(state.Q) - 2 * jnp.sum(means[:, None] * state.R, axis=2)
        rows = C[j, :K] - C[k, :K]
        between = jnp.take_along_axis(rows, j[:, None], 2) - jnp.take_along_axis(
            rows, k[:, None], 2
        )
        merged = jnp.diagonal(between, 0, 1, 2) <= _MERGED * (C[j, j] + C[k, k])
        ties = (merged[:, :, None] & merged[:, None]) * (1 + np.eye(K - 1))
        between = jnp.where(merged[:, :, None] | merged[:, None], ties, between)
        mean = jnp.where(merged, 0, distances[:, j] - distances[:, k])
        z, r, scale = jax.vmap(jax.vmap(orthants.standardised))(
            mean, 4 * v[:, None, None, None] * between
        )
        return z, r, jnp.where(merged, 0, scale)

    def _for_each(self, function: Any, z: Array, r: Array) -> Array:
        return jax.vmap(jax.vmap(functools.partial(function, points=self._points)))(z, r)

    def _for_winner(self, table: np.ndarray, example: Example, state: State) -> Float[Array, " K"]:
        """The nearest prototype's entry of table[cluster], and zeros for the others.

        A tie goes to the first, so that identical prototypes part, as they do in the flow.
        """
        K, dtype = len(self.labels), example.h.dtype
        d = jnp.stack([state.Q[k, k] for k in range(K)]) - 2 * example.h
        beaten = jnp.where(np.tri(K, k=-1, dtype=bool), d <= d[:, None], d < d[:, None])
        rows = jnp.where((example.label == np.arange(len(table)))[:, None], table.astype(dtype), 0)
        return jnp.where(jnp.sum(beaten.astype(dtype), axis=1) == 0, jnp.sum(rows, axis=0), 0)

    @property
    def _is_right(self) -> np.ndarray:
        """Whether each prototype has each cluster's label, on the axes (cluster, prototype)."""
        return np.array(self.clusters)[:, None] == self.labels

    @property
    def _f(self) -> np.ndarray:
        return np.where(self._is_right, *_RULES[self.rule]).astype(float)

    @property
    def _points(self) -> int:
        return self.order or _POINTS

    def _requirements(self) -> Iterator[Requirement]:
        yield from super()._requirements()
        if self.priors is not None:
            yield not_all_zero("priors", self.priors)


def _labels(name: str, values: Any) -> tuple[int, ...]:
    if not is_list(values) or not len(values):
        raise ValueError(
            f"{name} must be a list of one or more labels, like (0, 1), got {values!r}"
        )
    return tuple(integer(f"each of {name}", x, -(2**31), 2**31 - 1) for x in values)
