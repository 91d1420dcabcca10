"""Learning vector quantisation: two prototypes for two Gaussian clusters."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages.guards import ratio, root
from .._averages.normal import cumulative, density
from .._averages.quadrature import LARGEST_ORDER, factor, split
from .._base.checks import NONNEGATIVE, POSITIVE, PROBABILITY, NumbersLike, integer, is_list
from .._core.authorship import STEP_METHODS, is_current, trusted
from .._core.fields import optional, part, real
from .._core.measure import for_any_state
from .._core.model import AbstractModel
from .._core.orders import order_or
from .._core.parts import AbstractDrift, AbstractSpectrum, AbstractTasks
from .._core.state import State, check_state, gram_of
from .._core.step import Example, Inputs, MeanStep, Nodes, Step
from .._core.timeline import Setting, Switch
from .._core.traits import Quadrature, Traits
from .._core.transformation import OptimizerLike
from .._user_code.kinks import check_kinks, declared_kinks
from .rules import LABELS, RULE_CHECKS, TABLES, Rule, check_rule

_SIDE = np.array([1.0, -1.0])
_ORDER = 32


@trusted
class LVQ(AbstractModel):
    """Two prototypes on clusters N(offset · B_σ, variances[σ]) whose centres drift.

    Labels are 0 and 1, and `prior` is the probability of label 0. `eta` is the learning rate,
    `delta` the drift and `gamma` the weight decay. The default start is R = 0, Q = I.

    `rule` is "lvq1", "lvq+", "lvq+-", "lfm", "vq", an `RSLVQ`, or a function f(gap, label) that
    gives both prototypes' f for gap = d_1 − d_2. A function is averaged with `order` nodes between
    any two of its jumps or kinks: at 0, and at the gaps in `kinks` or in the function's `.kinks`.

    `drift`, `teacher_overlaps`, `tasks` and `spectrum` change the teachers and the inputs, and
    `optimizer` replaces plain descent.

    >>> model = LVQ(eta=1, delta=0.2, prior=0.4)
    >>> float(model.error(model.start()))
    0.5
    """

    offset: Any = real(NONNEGATIVE)
    variances: tuple[Any, ...] = real(POSITIVE, several=True)
    prior: Any = real(PROBABILITY)
    rule: Any = part(RULE_CHECKS)
    kinks: tuple[float, ...] | None = optional(None, static=True)

    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {"class_errors": ("label",)}

    def __init__(
        self,
        eta: Setting,
        *,
        delta: Setting = 0,
        gamma: Setting = 0,
        offset: Setting = 1,
        variances: Setting | Sequence[Setting] = (0.5, 0.5),
        prior: Setting = 0.5,
        rule: Rule = "lvq1",
        switches: Sequence[Switch] = (),
        kinks: NumbersLike | None = None,
        order: int | None = None,
        drift: str | AbstractDrift = "random",
        teacher_overlaps: Setting | NumbersLike | None = None,
        tasks: AbstractTasks | None = None,
        optimizer: OptimizerLike = None,
        spectrum: AbstractSpectrum | None = None,
    ) -> None:
        self.drift, self.teacher_overlaps, self.tasks = drift, teacher_overlaps, tasks
        self.optimizer, self.spectrum = optimizer, spectrum
        if not is_list(variances) or len(variances) != 2:
            raise ValueError(f"variances must be two numbers, one a label, got {variances!r}")
        self.eta, self.delta, self.gamma, self.switches = eta, delta, gamma, switches
        self.offset, self.variances, self.prior = offset, tuple(variances), prior
        self.kinks, self.order = check_kinks(kinks), order
        if order is not None and type(self) is LVQ:  # a subclass may take quasi-random points
            integer("order", order, 2, LARGEST_ORDER)
        self.rule = check_rule("rule", rule, self.kinks)

    @property
    def shape(self) -> tuple[int, int]:
        return 2, 2

    def start(self) -> State:
        return State(np.zeros((2, 2)), np.eye(2))

    def traits(self) -> Traits:
        is_unsupervised = isinstance(self.rule, str) and self.rule == "vq"
        quadrature = Quadrature(order_or(self, _ORDER), LARGEST_ORDER)
        return Traits(
            labels=(0, 1),
            of_the_world=("offset", "variances", "prior"),
            quadrature=quadrature if callable(self.rule) else None,
            starts_too_symmetric=is_unsupervised,
            parted_by_labels=True,
            avoids_saddles=not is_unsupervised,
            loss_is_error=True,
        )

    def inputs(self, alpha: ArrayLike = 0) -> Inputs:
        now = self.at(alpha)
        means = now.offset * jnp.eye(2, dtype=now.offset.dtype)
        return Inputs(jnp.stack([now.prior, 1 - now.prior]), means, jnp.stack(now.variances))

    def target(self, example: Example, alpha: ArrayLike = 0) -> Array:
        return example.label

    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        f = self._f(_gap(example, state), example.label)
        return Step(a=f, c=f)

    def loss(self, example: Example, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """1 for a wrong label, and else 0."""
        return ((_gap(example, state) > 0) != (example.label == 1)).astype(example.h.dtype)

    def predict(self, example: Example, state: State, alpha: ArrayLike = 0) -> Array:
        return (_gap(example, state) > 0).astype(np.int32)

    def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return jnp.sum(self.inputs(alpha).priors * self._class_errors(state, alpha))

    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        p, means, v = self.inputs(alpha)
        z, t = self._margin(state, alpha)
        # For each label ⟨f⟩, ⟨f fᵀ⟩ and ⟨ζ f⟩, where d_2 − d_1 = t (z + ζ).
        if callable(self.rule):
            zeta, weights = self._split(z, t)
            gaps = jnp.where(t[:, None] > 0, -t[:, None] * (z[:, None] + zeta), 0)
            f = jax.vmap(jax.vmap(self._f, (0, None)))(gaps, LABELS)
            weighted = weights[..., None] * f
            mean, along = jnp.sum(weighted, axis=1), jnp.sum(zeta[..., None] * weighted, axis=1)
            square = jnp.sum(weighted[..., None] * f[:, :, None], axis=1)
        else:
            f, wins = TABLES[self.rule], cumulative(z[:, None] * _SIDE)
            mean = sum(wins[:, k, None] * f[:, k] for k in (0, 1))
            square = sum(
                wins[:, k, None, None] * (f[:, k, :, None] * f[:, k, None]) for k in (0, 1)
            )
            along = density(z)[:, None] * (f[:, 0] - f[:, 1])

        def mixed(weights: Array, values: Any) -> Array:
            return weights[0] * values[0] + weights[1] * values[1]

        on_students = mixed(ratio(p * v, t), along)[:, None] * 2 * _SIDE
        on_teachers = mixed(p, jnp.asarray(mean)[:, :, None] * means[:, None])
        G = jnp.hstack([on_students, on_teachers])
        return MeanStep(G, mixed(p, mean), mixed(p * v, square), on_means=on_teachers)

    def step_nodes(self, state: State, alpha: ArrayLike = 0) -> Nodes:
        """At a fixed gap a step is affine in the fields, so two points on each axis are exact."""
        if not is_current(self, "step_nodes", STEP_METHODS):
            return super().step_nodes(state, alpha)
        p, means, v = self.inputs(alpha)
        zeta, weights = self._split(*self._margin(state, alpha))
        F = factor(state.covariance)
        normal = (F[0] - F[1]) / jnp.linalg.norm(F[0] - F[1])
        across = 2 * np.vstack([np.eye(4), -np.eye(4)]) @ (jnp.eye(4) - jnp.outer(normal, normal))
        x = jnp.sqrt(v)[:, None, None, None] * (zeta[..., None, None] * normal + across) @ F.T
        x += (means @ gram_of(state)[2:])[:, None, None]

        def spread(y: Array | np.ndarray) -> Array:
            return jnp.broadcast_to(y.reshape(2, -1, 1), x.shape[:-1])

        examples = Example(x[..., :2], x[..., 2:], spread(LABELS), x[..., :0])
        return Nodes(spread(p[:, None] * weights / 8), examples, spread(v)).flattened()

    @for_any_state
    def error(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return jnp.sum(self.inputs(alpha).priors * self.observables(state, alpha)["class_errors"])

    @for_any_state
    def observables(self, state: State, alpha: ArrayLike = 0) -> dict[str, Array]:
        return {"class_errors": self._class_errors(state, alpha)}

    def _class_errors(self, state: State, alpha: ArrayLike) -> Float[Array, "2"]:
        return cumulative(-self._margin(state, alpha)[0] * _SIDE)

    def _margin(
        self, state: State, alpha: ArrayLike
    ) -> tuple[Float[Array, "2"], Float[Array, "2"]]:
        """For each label, d_2 − d_1 has the mean z t and the deviation t."""
        check_state(self.shape, state)
        _, means, v = self.inputs(alpha)
        R, Q, C = state.R, state.Q, state.covariance
        t = 2 * root(v * ((C[0, 0] - C[0, 1]) + (C[1, 1] - C[1, 0])))
        return ratio(2 * jnp.sum(means * (R[0] - R[1]), axis=1) - (Q[0, 0] - Q[1, 1]), t), t

    def _f(self, gap: Array, label: Array) -> Float[Array, "2"]:
        if callable(self.rule):
            return jnp.asarray(self.rule(gap, label)).astype(gap.dtype)
        # A tie goes to prototype 0, so that identical prototypes part, as they do in the flow.
        table = TABLES[self.rule].astype(gap.dtype)
        f = jnp.where(gap > 0, table[:, 1], table[:, 0])
        return jnp.where(label == 0, f[0], f[1])

    def _split(self, z: Array, t: Array) -> tuple[Array, Array]:
        """For each label, quadrature nodes in ζ and their weights, split at the rule's kinks."""
        kinks = jnp.sort(-jnp.append(declared_kinks(self.rule, self.kinks), 0))
        return split(ratio(kinks, t[:, None]) - z[:, None], order_or(self, _ORDER))


def _gap(example: Example, state: State) -> Float[Array, ""]:
    """d_1 − d_2, the difference between the squared distances to the two prototypes."""
    return (state.Q[0, 0] - 2 * example.h[0]) - (state.Q[1, 1] - 2 * example.h[1])
