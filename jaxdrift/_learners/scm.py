"""The soft committee machine: a two-layer network that learns its first layer by gradient."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages.guards import at_least
from .._averages.mehler import Network, Unit
from .._averages.quadrature import LARGEST_ORDER
from .._base.checks import FINITE, NONNEGATIVE, NumbersLike, flag, integer, one_each
from .._core.authorship import trusted
from .._core.fields import optional, part, real, static
from .._core.functions import Zero, or_zero
from .._core.measure import for_any_state
from .._core.model import AbstractModel
from .._core.orders import order_or
from .._core.parts import AbstractDrift, AbstractSpectrum, AbstractTasks
from .._core.state import State, check_state, has_white_teachers
from .._core.step import Example, MeanStep, Nodes, Step, check_keeps_inputs, with_target
from .._core.timeline import Setting, Switch
from .._core.traits import Quadrature, Traits
from .._core.transformation import OptimizerLike
from .._user_code.kinks import check_kinks
from .activations import ACTIVATION_CHECKS, CLOSED_FORMS, Activation, check_activation, unit
from .dropout import RATES, both_kept, chances, masks, mean_weights, response, reweight_nodes

_ORDER = 24
# Beyond this steepness the order that an activation needs grows with this power of it, as measured
# for tanh(cx) with c from 1 to 8.
_STEEP, _GROWTH = 1.2, 1.8
_MOST_FOR_PAIRS = 80  # highest order with pairs of students, whose η² term takes a time ∝ order⁴
_OF_THE_WORLD = "M", "noise_std", "small_eta", "teacher_activation"
_OF_THE_WORLD += "teacher_readout", "teacher_thresholds"
_SMALL_ETA_HAS_NO_RUNS = (
    "a model with small_eta=True cannot be simulated, since real steps have the η² term. Rescale "
    "it by a small factor such as f = 0.05: simulate model.replace(small_eta=False, eta=f * "
    "model.eta, delta=f * model.delta, gamma=f * model.gamma) at the times alphas / f. Scale "
    "readout_eta and threshold_eta by f too, and the times of schedules and switches by 1 / f"
)


class _Layer(NamedTuple):
    """The K students and then the M teachers, as the units of one layer."""

    C: Float[Array, "K+M K+M"]  # the covariance of their fields
    s: Float[Array, " K+M"]  # their weights in τ − y
    u: Float[Array, " K"]  # the students' readout, which is −s
    thresholds: Float[Array, " K+M"]
    noise: Float[Array, ""]  # the variance of the target's noise
    kept: Float[Array, " K+M"] | None  # with dropout, the chance that each is kept


# The mean step's G, ⟨a aᵀ⟩ before the readout and the masks weight it, and the extras' gains.
type _Moments = tuple[Array, Array | None, dict[str, Array]]


@trusted
class SCM(AbstractModel):
    """K students y = Σ g(w_k·ξ) learn from M drifting teachers τ = Σ g(B_m·ξ) + noise.

    `activation` is "erf", for erf(x/√2), "relu", "linear", or any elementwise JAX function, and the
    teachers share it unless `teacher_activation` is given. `eta` is the learning rate, `delta` the
    drift and `gamma` the weight decay. `small_eta=True` drops the η² term from the flow. The error
    is ½⟨(y − τ)²⟩ without the noise. The default start has Q_ii = 0.5, Q_ik = 0.49 and
    R = 0.01 + 10⁻⁵ eye(K, M). A linear unit with K = M = 1 is least mean squares.

    In full, y = Σ u_k g(h_k − θ_k). The rates `readout_eta` and `threshold_eta` train u from 1 and
    θ from 0, and the teachers have `teacher_readout` and `teacher_thresholds`. Without a closed
    form the averages are quadratures of that `order`, which are split at the `kinks`.

    With `dropout` each student is left out of an example's step with that chance p. The prediction,
    its `loss` and the error then use all students, times 1 − p.

    `drift`, `teacher_overlaps`, `tasks` and `spectrum` change the teachers and the inputs, and
    `optimizer` replaces plain descent.

    >>> SCM(eta=0.5, K=3, activation="relu").start().R.shape
    (3, 2)
    """

    K: int = static()
    M: int = static()
    activation: Any = part(ACTIVATION_CHECKS)
    noise_std: Any = real(NONNEGATIVE)
    small_eta: bool = static()
    teacher_activation: Any = part(ACTIVATION_CHECKS, optional=True)
    readout_eta: Any = optional(0, NONNEGATIVE)
    threshold_eta: Any = optional(0, NONNEGATIVE)
    teacher_readout: tuple[Any, ...] | None = optional(None, FINITE, several=True)
    teacher_thresholds: tuple[Any, ...] | None = optional(None, FINITE, several=True)
    kinks: tuple[float, ...] | None = optional(None, static=True)
    dropout: Any = optional(Zero(), RATES)

    exchangeable: ClassVar[bool] = True

    def __init__(
        self,
        eta: Setting,
        *,
        delta: Setting = 0,
        gamma: Setting = 0,
        K: int = 2,
        M: int = 2,
        activation: Activation = "erf",
        noise_std: Setting = 0,
        small_eta: bool = False,
        switches: Sequence[Switch] = (),
        teacher_activation: Activation | None = None,
        readout_eta: Setting = 0,
        threshold_eta: Setting = 0,
        teacher_readout: Sequence[Setting] | NumbersLike | None = None,
        teacher_thresholds: Sequence[Setting] | NumbersLike | None = None,
        dropout: Setting = 0,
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
        self.eta, self.delta, self.gamma, self.switches = eta, delta, gamma, switches
        self.K, self.M = integer("K", K, 1), integer("M", M, 1)
        self.kinks, self.order = check_kinks(kinks), order
        if order is not None and type(self) is SCM:  # a subclass may take quasi-random points
            integer("order", order, 2, LARGEST_ORDER)
        self.activation = check_activation("activation", activation, self.kinks)
        if teacher_activation is not None:
            teacher_activation = check_activation(
                "teacher_activation", teacher_activation, self.kinks
            )
        self.teacher_activation = teacher_activation
        self.noise_std, self.small_eta = noise_std, flag("small_eta", small_eta)
        self.readout_eta = or_zero("readout_eta", readout_eta, NONNEGATIVE)
        self.threshold_eta = or_zero("threshold_eta", threshold_eta, NONNEGATIVE)
        self.dropout = or_zero("dropout", dropout, RATES)
        self.teacher_readout, self.teacher_thresholds = (
            None if x is None else one_each(f"teacher_{name}", x, self.M, "teachers")
            for name, x in (("readout", teacher_readout), ("thresholds", teacher_thresholds))
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.K, self.M

    @property
    def noises(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The label's noise, and then one for each student's mask."""
        return 1 + self.K * self._drops

    def start(self) -> State:
        Q = np.where(np.eye(self.K), 0.5, 0.49)
        extras = {}
        if not isinstance(self.readout_eta, Zero):
            extras["readout"] = np.ones(self.K)
        if not isinstance(self.threshold_eta, Zero):
            extras["thresholds"] = np.zeros(self.K)
        return State(0.01 + 1e-5 * np.eye(self.K, self.M), Q, **extras)

    # One example.

    def target(self, example: Example, alpha: ArrayLike = 0) -> Array:
        now, b = self.at(alpha), example.b
        if now.teacher_thresholds is not None:
            b = b - jnp.stack(now.teacher_thresholds)
        g = self._units()[1].g(b)
        g = g if now.teacher_readout is None else jnp.stack(now.teacher_readout) * g
        return jnp.sum(g) + now.noise_std * example.noise[0]

    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        """a_k = (τ − y) u_k g′(x_k), where y = Σ u_k g(x_k) and x_k = h_k − θ_k."""
        now, (g, slope, _) = self.at(alpha), self._units()[0]
        x, u = _fields_and_readout(example, state)
        kept = masks(example.noise[1:], now.dropout).astype(x.dtype) if self._drops else 1

        outputs = kept * g(x)
        residual = with_target(now, example, alpha).target - jnp.sum(u * outputs)
        a = residual * u * kept * slope(x)

        gains = {
            "readout": now.readout_eta * residual * outputs,
            "thresholds": -now.threshold_eta * a,
        }
        return Step(a, jnp.zeros_like(x), {k: v for k, v in gains.items() if k in state.extras})

    def loss(self, example: Example, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """½ (τ − y)², with the noise."""
        return (
            with_target(self, example, alpha).target - self._output(example, state, alpha)
        ) ** 2 / 2

    def predict(self, example: Example, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return self._output(example, state, alpha)

    def _output(self, example: Example, state: State, alpha: ArrayLike) -> Float[Array, ""]:
        x, u = _fields_and_readout(example, state)
        return (1 - self.at(alpha).dropout) * jnp.sum(u * self._units()[0].g(x))

    def borders(self, state: State) -> list[Array]:
        # Only the students' slopes make the step jump.
        kinks, thresholds = self._units()[0].kinks, self._layer(state)[1]
        return [*(thresholds[: self.K, None] + kinks), *[jnp.zeros(0)] * self.M]

    # Averages over the examples. The residual is τ − y = Σ_a s_a g(x_a), over all K + M units.

    @for_any_state
    def error(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        check_state(self.shape, state)
        check_keeps_inputs(self)
        return self._half_squared_difference(state, alpha)

    def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        return self._half_squared_difference(state, alpha) + self.at(alpha).noise_std ** 2 / 2

    def _half_squared_difference(self, state: State, alpha: ArrayLike) -> Float[Array, ""]:
        """½ Σ s_a s_b ⟨g(x_a) g(x_b)⟩."""
        C, (s, thresholds) = state.covariance, self.at(alpha)._layer(state)
        s = s * chances(self.at(alpha).dropout, *self.shape) if self._drops else s
        if self._is_exact(state):
            I2 = CLOSED_FORMS[self.activation].I2(self._products(C, thresholds))
            return at_least(jnp.sum(s[:, None] * s * I2) / 2, 0)
        return at_least(self._network().error(C, s, thresholds), 0)

    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        now = self.at(alpha)
        C, (s, thresholds), noise = state.covariance, now._layer(state), now.noise_std**2
        u = -s[: self.K]
        kept = chances(now.dropout, *self.shape) if self._drops else None
        formulas = now._closed_forms if self._is_exact(state) else now._series
        G, aa, gains = formulas(state, _Layer(C, s, u, thresholds, noise, kept))
        if aa is not None and state.readout is not None:
            aa = u[:, None] * aa * u
        if aa is not None and self._drops:
            aa *= both_kept(now.dropout, self.K)
        return MeanStep(G, jnp.zeros(self.K), aa, gains or None)

    def _closed_forms(self, state: State, layer: _Layer) -> _Moments:
        """G_kj = ⟨∂a_k/∂x_j⟩ and ⟨a_i a_k⟩, from the integrals I2, I3 and I4 of Saad and Solla."""
        (C, s, u, thresholds, noise, kept), K = layer, self.K
        form, C = CLOSED_FORMS[self.activation], self._products(C, thresholds)
        weights, white = mean_weights(s, K, kept), has_white_teachers(state)

        G = form.response(C, s, K) if kept is None else response(form, C, s, K, kept)
        aa = None if self.small_eta else form.second_moment(C, s, K, noise, white, kept)

        gains = {}
        if state.thresholds is not None:  # a linear unit's residual has the mean −s·θ
            gains["thresholds"] = self.threshold_eta * u * jnp.sum(weights * thresholds, -1)
        if state.readout is not None:
            G = u[:, None] * G
            gains["readout"] = self.readout_eta * jnp.sum(weights * form.I2(C)[:K], axis=1)
        return G, aa, gains

    def _series(self, state: State, layer: _Layer) -> _Moments:
        """The same for any activation. The mean step descends the kept students' mean loss."""
        (C, s, _, thresholds, noise, kept), K = layer, self.K
        network = self._network()
        dC, ds, dtheta = jax.grad(network.error, (0, 1, 2))(C, s, thresholds, kept)
        G = -(dC + dC.T)[:K]
        aa = None if self.small_eta else network.second_moment(C, s, thresholds, noise, kept)
        gains = {
            "readout": self.readout_eta * ds[:K],
            "thresholds": -self.threshold_eta * dtheta[:K],
        }
        return G, aa, gains

    def step_nodes(self, state: State, alpha: ArrayLike = 0) -> Nodes:
        nodes = super().step_nodes(state, alpha)
        return reweight_nodes(nodes, self.at(alpha).dropout) if self._drops else nodes

    def _products(self, C: Array, thresholds: Array) -> Array:
        """⟨(x − θ)(x − θ)ᵀ⟩. Of the closed forms, only the linear one allows thresholds."""
        return C + thresholds[:, None] * thresholds if self._is_linear else C

    def _layer(self, state: State) -> tuple[Float[Array, " K+M"], Float[Array, " K+M"]]:
        """Each unit's weight in τ − y, and its threshold."""

        def or_default(values: object, count: int, default: float) -> Array | np.ndarray:
            return np.full(count, default) if values is None else jnp.asarray(values)

        s = -or_default(state.readout, self.K, 1.0), or_default(self.teacher_readout, self.M, 1.0)
        shifts = (
            or_default(state.thresholds, self.K, 0.0),
            or_default(self.teacher_thresholds, self.M, 0.0),
        )
        return jnp.concatenate(s), jnp.concatenate(shifts)

    # What kind of machine this is.

    def traits(self) -> Traits:
        # Linear students count only by their sum.
        is_summed = self._is_linear and isinstance(self.readout_eta, Zero) and not self._drops
        return Traits(
            optional_extras=("readout", "thresholds"),
            extra_rates=("readout_eta", "threshold_eta"),
            of_the_world=_OF_THE_WORLD,
            chances=("dropout",),
            quadrature=self._quadrature(),
            learns_from_zero=self._is_linear and self.K == 1,
            # For K = M the start has only the symmetry of the specialised state that it leads to.
            starts_too_symmetric=self.K != self.M and max(self.K, self.M) > 2 and not is_summed,
            why_no_runs=_SMALL_ETA_HAS_NO_RUNS if self.small_eta else None,
            avoids_saddles=is_summed,
            has_idle_directions=is_summed,
            is_smooth="relu" not in (self.activation, self.teacher_activation),
            loss_is_error=True,
            target_noise="noise_std",
        )

    @property
    def _drops(self) -> bool:
        return not isinstance(self.dropout, Zero)

    @property
    def _is_linear(self) -> bool:
        return self.activation == "linear"

    def _is_exact(self, state: State) -> bool:
        """Whether the averages have closed forms at that state."""
        return self._has_closed_forms(with_thresholds="thresholds" in state.extras)

    def _has_closed_forms(self, with_thresholds: bool) -> bool:
        if not isinstance(self.activation, str):
            return False
        is_shared = self.teacher_activation is None or self.teacher_activation == self.activation
        is_centred = not with_thresholds and self.teacher_thresholds is None
        return is_shared and (is_centred or self._is_linear)

    def _quadrature(self) -> Quadrature | None:
        if self._has_closed_forms(with_thresholds=True):
            return None
        starts_exact = self._has_closed_forms(not isinstance(self.threshold_eta, Zero))
        only_with = "thresholds" if starts_exact else None
        return Quadrature(self._order, self._most_affordable_order, only_with=only_with)

    @property
    def _order(self) -> int:
        """The order in use. The default suits the steeper activation, for fields of variance 1."""
        activations = self.activation, self.teacher_activation
        steepness = max(getattr(x, "steepness", 0) for x in activations)
        wanted = round(_ORDER * max(1, steepness / _STEEP) ** _GROWTH)
        # The cap leaves room for the finer order that checks this one.
        return order_or(self, min(wanted, 3 * self._most_affordable_order // 4 - 1))

    @property
    def _most_affordable_order(self) -> int:
        return LARGEST_ORDER if self.K == 1 or self.small_eta else _MOST_FOR_PAIRS

    def _units(self) -> tuple[Unit, Unit]:
        student, teacher = unit(self.activation, self.kinks), self.teacher_activation
        return student, student if teacher is None else unit(teacher, self.kinks)

    def _network(self) -> Network:
        return Network(*self._units(), self.K, self._order)


def _fields_and_readout(example: Example, state: State) -> tuple[Array, Array | int]:
    """The students' fields less their thresholds, and their readout."""
    x = example.h if state.thresholds is None else example.h - state.thresholds
    return x, 1 if state.readout is None else state.readout
