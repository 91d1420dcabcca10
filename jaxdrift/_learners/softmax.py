"""A linear classifier that descends the cross-entropy: logistic regression with any labels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages import logistic
from .._averages.quadrature import LARGEST_ORDER
from .._base.checks import NONNEGATIVE, PROBABILITY, NumbersLike, integer
from .._core.authorship import overrides, trusted
from .._core.fields import optional
from .._core.functions import Zero, or_zero
from .._core.orders import order_or, states_mean_loss
from .._core.parts import AbstractDrift, AbstractSpectrum, AbstractTasks
from .._core.state import State, check_state
from .._core.step import Example, Inputs, MeanStep, Step, with_target
from .._core.timeline import Setting, Switch
from .._core.traits import Quadrature, Traits
from .._core.transformation import OptimizerLike
from .clusters import CLUSTER_FIELDS, AbstractClassifier, entry

# The default order by the number of labels. That of two is exact to rounding.
_ORDERS, _POINTS = {2: 108, 3: 28, 4: 24}, 2**12
# Up to each number of labels, the errors take this many times fewer points than the loss. As
# measured, twice as many points then change no class's error by 5·10⁻⁴, so the first order stands.
_FEWER_FOR_THE_ERROR = {6: 8, 8: 4, 12: 2}
_MOST_AFFORDABLE = {3: LARGEST_ORDER, 4: 160}


@trusted
class Softmax(AbstractClassifier):
    """One student for each label, with the probabilities softmax(h − θ), on clusters
    N(offset · B_σ, variances[σ]) whose labels are listed in `clusters`.

    Each step has a_k = [k = label] − softmax(h − θ)_k, and `threshold_eta` trains θ from 0. The
    `loss` is the cross-entropy, and the error the chance that the likeliest label is not the
    cluster's. With the chance `label_noise` the learner is told one of the other labels.

    In a replay, the default `clusters` stand for as many labels as the stream has.

    The default start is R = 0, Q = I. The other arguments are those of `Prototypes`.

    >>> end = jd.asymptote(Softmax(eta=0.5, delta=0.05))
    >>> round(float(end.error), 4), round(float(end.loss), 4)
    (0.2324, 0.4837)
    """

    label_noise: Any = optional(0, PROBABILITY)
    threshold_eta: Any = optional(0, NONNEGATIVE)

    def __init__(
        self,
        eta: Setting,
        *,
        clusters: Sequence[int] = (0, 1),
        priors: Sequence[Setting] | NumbersLike | None = None,
        variances: Setting | Sequence[Setting] = 0.5,
        offset: Setting = 1,
        label_noise: Setting = 0,
        threshold_eta: Setting = 0,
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
        self._store_clusters(clusters, priors, variances, offset)
        if len(self.labels) < 2:
            raise ValueError(f"clusters must have two or more labels, got {self.clusters}")
        self.label_noise = or_zero("label_noise", label_noise, PROBABILITY)
        self.threshold_eta = or_zero("threshold_eta", threshold_eta, NONNEGATIVE)
        # A subclass may take quasi-random points, as many labels do.
        on_a_grid = type(self) is Softmax and not self._has_many_students
        largest = LARGEST_ORDER if on_a_grid else math.inf
        self.order = order if order is None else integer("order", order, 8, largest)

    @property
    def labels(self) -> tuple[int, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return tuple(sorted(set(self.clusters)))

    def start(self) -> State:
        K = len(self.labels)
        thresholds = None if isinstance(self.threshold_eta, Zero) else np.zeros(K)
        return State(np.zeros(self.shape), np.eye(K), thresholds=thresholds)

    def inputs(self, alpha: ArrayLike = 0) -> Inputs:
        """With label noise, each cluster stands once for every label that it may be given."""
        clusters, K = self._clusters(alpha), len(self.labels)
        if isinstance(noise := self.at(alpha).label_noise, Zero):
            return clusters
        priors = [(1 - noise) * clusters.priors, *[noise / (K - 1) * clusters.priors] * (K - 1)]
        return Inputs(jnp.concatenate(priors), *(jnp.concatenate([x] * K) for x in clusters[1:]))

    def target(self, example: Example, alpha: ArrayLike = 0) -> Array:
        K, ranks = len(self.labels), np.searchsorted(self.labels, self.clusters)
        shifts = np.arange(1 if isinstance(self.label_noise, Zero) else K)
        labels = np.take(self.labels, (shifts[:, None] + ranks).ravel() % K)
        return entry(labels, example.label == np.arange(len(labels)))

    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        is_told, x = self._logits(example, state, alpha)
        if len(x) == 2:  # one exponential, and half the work
            second = is_told[1] - jax.nn.sigmoid(x[1])
            a = jnp.stack([-second, second])
        else:
            odds = jnp.exp(x - _largest(x))
            a = is_told - odds / jnp.sum(odds)
        gains = {
            name: -self.at(alpha).threshold_eta * a for name in state.extras.keys() & {"thresholds"}
        }
        return Step(a, jnp.zeros_like(a), gains)

    def loss(self, example: Example, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """The cross-entropy: −log of the probability of the label that the learner is told."""
        is_told, x = self._logits(example, state, alpha)
        x -= _largest(x)
        return jnp.log(jnp.sum(jnp.exp(x))) - jnp.sum(is_told * x)

    def probabilities(
        self, example: Example, state: State, alpha: ArrayLike = 0
    ) -> Float[Array, " K"]:
        """softmax(h − θ): the probability that the learner gives to each label."""
        return jax.nn.softmax(example.h - self._biases(state) / 2)

    def _logits(self, example: Example, state: State, alpha: ArrayLike) -> tuple[Array, Array]:
        """The label that the learner is told, as a one-hot vector, and h − θ less its first."""
        is_told = with_target(self, example, alpha).target == np.array(self.labels, np.int32)
        x = example.h if state.thresholds is None else example.h - state.thresholds
        return is_told.astype(x.dtype), x - x[0]

    def _biases(self, state: State) -> Float[Array, " K"]:
        none = jnp.zeros(len(self.labels), state.Q.dtype)
        return none if state.thresholds is None else 2 * state.thresholds

    def borders(self, state: State) -> list[Any]:
        return [()] * sum(self.shape)

    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        (priors, means, v), K = self._clusters(alpha), len(self.labels)
        y, (p, pp, _) = self._told_chances(alpha), self._moments(state, alpha)

        def mixed(weights: Array, each: Array) -> Array:
            return jnp.sum(weights[:, None, None] * each, axis=0)

        on_students = mixed(priors * v, pp - p[..., None] * np.eye(K))
        on_teachers = mixed(priors, (y - p)[..., None] * means[:, None])
        yp = y[..., None] * p[:, None]
        aa = mixed(priors * v, y[..., None] * np.eye(K) - (yp + yp.mT) + pp)
        gains = {"thresholds": -self.at(alpha).threshold_eta * (priors @ (y - p))}
        G = jnp.hstack([on_students, on_teachers])
        return MeanStep(G, jnp.zeros(K), aa, gains, on_means=on_teachers)

    def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        surprise = self._told_chances(alpha) * self._moments(state, alpha).surprise
        return jnp.sum(self._clusters(alpha).priors[:, None] * surprise)

    def _observe(
        self, errors: Float[Array, " M"], state: State, alpha: ArrayLike
    ) -> dict[str, Array]:
        """`class_errors` for each label, and the mean `loss` unless a subclass has another."""
        found = super()._observe(errors, state, alpha)
        if not states_mean_loss(self) or overrides(self, "mean_loss"):
            return found
        return found | {"loss": self.mean_loss(state, alpha)}

    def _told_chances(self, alpha: ArrayLike) -> Float[Array, "M K"]:
        noise = self.at(alpha).label_noise
        return jnp.where(self._is_right, 1 - noise, noise / (len(self.labels) - 1))

    def _moments(self, state: State, alpha: ArrayLike) -> logistic.Logistic:
        """The averages within each cluster."""
        check_state(self.shape, state)
        (_, means, v), K = self._clusters(alpha), len(self.labels)
        centres = jnp.sum(means[:, None] * state.R, axis=2) - self._biases(state) / 2
        return logistic.moments(centres, v, state.covariance[:K, :K], self._order)

    @property
    def _order(self) -> int:
        if self._has_many_students:
            return self.order or _POINTS
        return order_or(self, _ORDERS[K]) if (K := len(self.labels)) > 2 else _ORDERS[2]

    @property
    def _points_for_error(self) -> int:
        allowed = (x for most, x in _FEWER_FOR_THE_ERROR.items() if len(self.labels) <= most)
        return max(self._order // max(allowed, default=1), 16)

    def traits(self) -> Traits:
        K = len(self.labels)
        most = _MOST_AFFORDABLE.get(K, 32 * _POINTS)
        quadrature = Quadrature(self._order, most, takes_points=self._has_many_students)
        return Traits(
            labels=self.labels,
            optional_extras=("thresholds",),
            extra_rates=("threshold_eta",),
            of_the_world=(*CLUSTER_FIELDS, "label_noise"),
            quadrature=quadrature if K > 2 else None,
            learns_from_zero=True,
            avoids_saddles=True,
            has_idle_directions=True,  # the sum of the students gets no step
            is_smooth=True,
            measures_at_once="_error_and_observables",
        )


def _largest(x: Array) -> Array:
    """The largest entry, which cancels in a softmax. `jnp.max` would not unroll into scalars."""
    return functools.reduce(jnp.maximum, x)


def with_labels(model: Softmax, count: int) -> Softmax:
    """The model with a student for each of that many labels, if it has the default clusters."""
    if count <= len(model.labels) or model.clusters != (0, 1):
        return model
    if model.priors is not None or isinstance(model.variances, tuple):
        return model
    return model.replace(clusters=range(count))
