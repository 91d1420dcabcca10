"""Any number of labelled prototypes, of which the nearest one learns."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages import orthants
from .._base.checks import NumbersLike, choice, integer, warn
from .._core.authorship import trusted
from .._core.fields import part, static
from .._core.functions import Name
from .._core.parts import AbstractDrift, AbstractSpectrum, AbstractTasks
from .._core.state import State
from .._core.step import Example, MeanStep, Step, with_target
from .._core.timeline import Setting, Switch
from .._core.traits import Quadrature, Traits
from .._core.transformation import OptimizerLike
from .clusters import CLUSTER_FIELDS, AbstractClassifier, checked_labels

# The winner's f if it has the example's label, and if it has another.
_RULES = {"lvq1": (1, -1), "lvq+": (1, 0), "vq": (1, 1)}
_POINTS, _MOST_POINTS = 2**10, 2**16  # quasi-random points: at first, and at most
_LEANING = 0.01  # the default start's asymmetry


@trusted
class Prototypes(AbstractClassifier):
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
    rule: Any = part()

    def __init__(
        self,
        eta: Setting,
        *,
        labels: Sequence[int] = (0, 1),
        clusters: Sequence[int] = (0, 1),
        priors: Sequence[Setting] | NumbersLike | None = None,
        variances: Setting | Sequence[Setting] = 0.5,
        offset: Setting = 1,
        rule: str = "lvq1",
        delta: Setting = 0,
        gamma: Setting = 0,
        switches: Sequence[Switch] = (),
        order: int | None = None,
        drift: str | AbstractDrift = "random",
        teacher_overlaps: Setting | NumbersLike | None = None,
        tasks: AbstractTasks | None = None,
        optimizer: OptimizerLike = None,
        spectrum: AbstractSpectrum | None = None,
    ) -> None:
        self.drift, self.teacher_overlaps, self.tasks = drift, teacher_overlaps, tasks
        self.optimizer, self.spectrum = optimizer, spectrum
        self.eta, self.delta, self.gamma, self.switches = eta, delta, gamma, switches
        self.labels, self.rule = (
            checked_labels("labels", labels),
            Name(choice("rule", rule, _RULES)),
        )
        self._store_clusters(clusters, priors, variances, offset)
        if rule != "vq" and (strays := set(self.labels) - set(self.clusters)):
            warn(f"no cluster has the label {min(strays)}, as clusters = {self.clusters}")
        self.order = order if order is None else integer("order", order, 16)

    def start(self) -> State:
        R = np.zeros(self.shape)
        for k, label in enumerate(self.labels):
            if self.labels.count(label) > 1:
                homes = np.flatnonzero(self._is_right[:, k] | (label not in self.clusters))
                rank = self.labels[:k].count(label)
                R[k, homes[rank % len(homes)]] = _LEANING * (1 + rank) / self.labels.count(label)
        return State(R, np.eye(len(R)))

    def traits(self) -> Traits:
        quadrature = Quadrature(self._points, _MOST_POINTS, takes_points=True)
        return Traits(
            labels=tuple(sorted({*self.labels, *self.clusters})),
            of_the_world=CLUSTER_FIELDS,
            quadrature=quadrature if self._has_many_students else None,
            starts_too_symmetric=self.rule == "vq",
            loss_is_error=True,
            measures_at_once="_error_and_observables",
        )

    def _biases(self, state: State) -> Float[Array, " K"]:
        return jnp.stack([state.Q[k, k] for k in range(len(self.labels))])

    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        is_right = with_target(self, example, alpha).target == np.array(self.labels, np.int32)
        f = jnp.where(self._wins(example, state), jnp.where(is_right, *_RULES[self.rule]), 0)
        return Step(a=f.astype(example.h.dtype), c=f.astype(example.h.dtype))

    def loss(self, example: Example, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """1 for a wrong label, and else 0."""
        is_wrong = self.predict(example, state) != with_target(self, example, alpha).target
        return is_wrong.astype(example.h.dtype)

    def borders(self, state: State) -> list[Any]:
        """A prototype begins to win where it is as near as the nearest of the earlier ones."""
        lengths = jnp.diagonal(state.Q)

        def border(k: int, h: Array) -> Array:
            return (lengths[k] - jnp.min(lengths[:k] - 2 * h)) / 2

        later = [functools.partial(border, k) for k in range(1, len(lengths))]
        return [(), *later, *[()] * len(self.clusters)]

    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        p, means, v = self.inputs(alpha)
        f = np.where(self._is_right, *_RULES[self.rule]).astype(float)
        on_students = self._pushes(state, alpha, (p * v)[:, None] * f)
        clusters, students = np.indices(f.shape).reshape(2, -1)
        wins = self._chances_to_win(state, alpha, clusters, students, self._points)
        mean = p[:, None] * f * wins.reshape(f.shape)
        on_teachers = jnp.sum(mean[..., None] * means[:, None], axis=0)
        aa = jnp.diag(jnp.sum(v[:, None] * f * mean, axis=0))
        G = jnp.hstack([on_students, on_teachers])
        return MeanStep(G, jnp.sum(mean, axis=0), aa, on_means=on_teachers)

    def _pushes(
        self, state: State, alpha: ArrayLike, weights: Float[Array, "M K"]
    ) -> Float[Array, "K K"]:
        """The derivative in h_j of prototype k's chance to win, summed over the clusters with those
        weights.

        The border between two winners is integrated once for each. If one integral served both, the
        shares of two prototypes that have nearly merged would not add up.
        """
        M, K = weights.shape
        if K == 1:
            return jnp.zeros((1, 1))
        clusters, k, j = np.nonzero(np.broadcast_to(~np.eye(K, dtype=bool), (M, K, K)))
        self._check_contests_fit(len(clusters), self._points)
        z, r, scale = self._margins(state, alpha, clusters, np.stack([k, j], axis=1))
        # Prototype k's margin over j gains 2 (h_k − h_j).
        slopes = 2 * scale[:, 0] * orthants.first_slopes(z, r, self._points)
        pushes = jnp.sum(weights[..., None] * slopes.reshape(M, K, K - 1), axis=0)
        apart = np.eye(K)[:, None] - np.eye(K)[j[: K * (K - 1)].reshape(K, K - 1)]
        return jnp.sum(pushes[..., None] * apart, axis=1)

    def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return AbstractClassifier.error(self, state, alpha)

    @property
    def _points(self) -> int:
        return self.order or _POINTS

    @property
    def _points_for_error(self) -> int:
        return self._points
