"""The soft committee machine: a two-layer network that learns its first layer by gradient."""

from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import at_least
from .._averages.mehler import Network, Unit
from .._averages.quadrature import LARGEST_ORDER
from .._base.checks import FINITE, NONNEGATIVE, flag, integer, one_each
from .._core.bands import Tracked
from .._core.details import Details, Quadrature, order_or
from .._core.fields import optional, part, real, static
from .._core.functions import Function, Zero, or_zero
from .._core.measure import for_any_state
from .._core.model import AbstractModel
from .._core.orders import integrands
from .._core.state import State, check_state, has_white_teachers
from .._core.step import Averages, Example, MeanStep, Nodes, Step, told
from .._user_code.kinks import check_kinks
from .._user_code.trials import generic_model
from .activations import CLOSED_FORMS, check_activation, check_true_slope, unit
from .dropout import RATES, both_kept, chances, masks, mean_weights, response, reweighted

_ORDER = 24
# Beyond this steepness the order that an activation needs grows with this power of it, as measured
# for tanh(cx) with c from 1 to 8.
_STEEP, _GROWTH = 1.2, 1.8
_MOST_FOR_PAIRS = 80  # highest order with pairs of students, whose η² term takes a time ∝ order⁴


class SCM(Details, AbstractModel):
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
    activation: Any = part()
    noise_std: Any = real(NONNEGATIVE)
    small_eta: bool = static()
    teacher_activation: Any = optional(None)
    readout_eta: Any = optional(0, NONNEGATIVE)
    threshold_eta: Any = optional(0, NONNEGATIVE)
    teacher_readout: tuple[Any, ...] | None = optional(None, FINITE, several=True)
    teacher_thresholds: tuple[Any, ...] | None = optional(None, FINITE, several=True)
    kinks: tuple[float, ...] | None = optional(None, static=True)
    dropout: Any = optional(Zero(), RATES, since=3)

    exchangeable: ClassVar[bool] = True

    def __init__(
        self,
        eta: Any,
        *,
        delta: Any = 0,
        gamma: Any = 0,
        K: int = 2,
        M: int = 2,
        activation: Any = "erf",
        noise_std: Any = 0,
        small_eta: bool = False,
        switches: Any = (),
        teacher_activation: Any = None,
        readout_eta: Any = 0,
        threshold_eta: Any = 0,
        teacher_readout: Any = None,
        teacher_thresholds: Any = None,
        dropout: Any = 0,
        kinks: Any = None,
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
        self.K, self.M = integer("K", K, 1), integer("M", M, 1)
        self.kinks, self.order = check_kinks(kinks), order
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

    @property
    def _drops(self) -> bool:
        return not isinstance(self.dropout, Zero)

    def _chances(self) -> dict[str, Any]:
        return {"the rate of dropout, which decides each example's masks": self.dropout}

    def _reweighted(self, nodes: Nodes, alpha: Any) -> Nodes:
        return reweighted(nodes, self.at(alpha).dropout) if self._drops else nodes

    def _quadrature(self, state: State | Tracked) -> Quadrature | None:
        return None if self._is_exact(state) else Quadrature(order_or(self, self._first_order()))

    def _largest_order(self) -> int:
        return LARGEST_ORDER if type(self) is SCM else super()._largest_order()

    def _first_order(self) -> int:
        """The default order, which suits the steeper activation for fields of variance 1."""
        steepness = max(getattr(x, "steepness", 0) for x in self._activations().values())
        wanted = round(_ORDER * max(1, steepness / _STEEP) ** _GROWTH)
        # The cap leaves room for the finer order that checks this one.
        return min(wanted, 3 * self._most_affordable_order() // 4 - 1)

    def _most_affordable_order(self) -> int:
        return LARGEST_ORDER if self.K == 1 or self.small_eta else _MOST_FOR_PAIRS

    def _activations(self) -> dict[str, Any]:
        return {"activation": self.activation, "teacher_activation": self.teacher_activation}

    def _is_smooth(self) -> bool:
        return "relu" not in self._activations().values()

    def _scanned_functions(self) -> dict[str, Any]:
        plain = {k: x.fn for k, x in self._activations().items() if isinstance(x, Function)}
        return {name: check_activation(name, fn, self.kinks) for name, fn in plain.items()}

    def _check_averageable(self) -> None:
        with jax.ensure_compile_time_eval():
            for name, activation in generic_model(self)._activations().items():
                if callable(activation) and not integrands(self):
                    check_true_slope(name, activation)

    def _is_exact(self, state: State | Tracked | None) -> bool:
        """Whether the averages have closed forms at `state`, or for None at the default start."""
        shared = self.teacher_activation is None or self.teacher_activation == self.activation
        extras = self._trained() if state is None else state.extras
        centred = "thresholds" not in extras and self.teacher_thresholds is None
        return isinstance(self.activation, str) and bool(shared) and (centred or self._is_linear)

    @property
    def _is_linear(self) -> bool:
        return self.activation == "linear"

    def _may_meet_saddles(self) -> bool:
        return not self._has_idle_directions()

    def _has_idle_directions(self) -> bool:
        """Linear students count only by their sum."""
        return self._is_linear and isinstance(self.readout_eta, Zero) and not self._drops

    def _learns_from_zero(self) -> bool:
        return self._is_linear and self.K == 1

    def _target_noise_std(self) -> Any:
        return self.noise_std

    def _kind_of_averages(self) -> tuple[str, int]:
        order = order_or(self, self._first_order())
        return (self.activation, 0) if self._is_exact(None) else ("series", order)

    def start(self) -> State:
        Q = np.where(np.eye(self.K), 0.5, 0.49)
        return State(0.01 + 1e-5 * np.eye(self.K, self.M), Q, **self._trained())

    def _starts_too_symmetric(self) -> bool:
        # For K = M the start has only the symmetry of the specialised state that it leads to.
        return self.K != self.M and max(self.K, self.M) > 2 and self._may_meet_saddles()

    def _extras(self) -> tuple[dict[str, Any], Collection[str]]:
        return self._trained(), ("readout", "thresholds")

    def _rate_of_extras(self) -> Any:
        return self.readout_eta + self.threshold_eta

    def target(self, example: Example, alpha: Any = 0) -> Array:
        now = self.at(alpha)
        b = (
            example.b
            if now.teacher_thresholds is None
            else example.b - jnp.stack(now.teacher_thresholds)
        )
        g = self._units()[1].g(b)
        g = g if now.teacher_readout is None else jnp.stack(now.teacher_readout) * g
        return jnp.sum(g) + now.noise_std * example.noise[0]

    def step(self, example: Example, state: State, alpha: Any = 0) -> Step:
        now, student = self.at(alpha), self._units()[0]
        (h, u), kept = _weighted(example, state), 1
        if self._drops:
            kept = masks(example.noise[1:], now.dropout).astype(h.dtype)
        g = kept * student.g(h)
        residual = told(now, example, alpha).target - jnp.sum(u * g)
        a = residual * u * kept * student.slope(h)
        extras = {
            "readout": now.readout_eta * residual * g,
            "thresholds": -now.threshold_eta * a,
        }
        return Step(a, jnp.zeros_like(h), {k: x for k, x in extras.items() if k in state.extras})

    def loss(self, example: Example, state: State, alpha: Any = 0) -> Float[Array, ""]:
        """½ (τ − y)², with the noise."""
        return (told(self, example, alpha).target - self._output(example, state, alpha)) ** 2 / 2

    def predict(self, example: Example, state: State, alpha: Any = 0) -> Float[Array, ""]:
        return self._output(example, state, alpha)

    def _output(self, example: Example, state: State, alpha: Any) -> Float[Array, ""]:
        h, u = _weighted(example, state)
        return (1 - self.at(alpha).dropout) * jnp.sum(u * self._units()[0].g(h))

    @for_any_state
    def averages(self, state: State, alpha: Any = 0) -> Averages:
        return self._exact_step(state, alpha).averages(state)

    def _exact_step(self, state: State, alpha: Any) -> MeanStep:
        now, K = self.at(alpha), self.K
        C, (s, thresholds), noise = state.covariance, now._layer(state), now.noise_std**2
        u, extras, kept = -s[:K], {}, chances(now.dropout, K, self.M) if self._drops else None
        if self._is_exact(state):
            form, C = CLOSED_FORMS[self.activation], self._products(C, thresholds)
            weights, white = mean_weights(s, K, kept), has_white_teachers(state)
            G = form.response(C, s, K) if kept is None else response(form, C, s, K, kept)
            aa = None if self.small_eta else form.second_moment(C, s, K, noise, white, kept)
            if state.thresholds is not None:  # a linear unit's residual has the mean −s·θ
                extras["thresholds"] = now.threshold_eta * u * jnp.sum(weights * thresholds, -1)
            if state.readout is not None:
                G = u[:, None] * G
                extras["readout"] = now.readout_eta * jnp.sum(weights * form.I2(C)[:K], axis=1)
        else:
            # The mean step descends the mean loss of the students that are kept.
            network = now._network()
            dC, ds, dtheta = jax.grad(network.error, (0, 1, 2))(C, s, thresholds, kept)
            G = -(dC + dC.T)[:K]
            aa = None if self.small_eta else network.second_moment(C, s, thresholds, noise, kept)
            extras["readout"] = now.readout_eta * ds[:K]
            extras["thresholds"] = -now.threshold_eta * dtheta[:K]
        if aa is not None and state.readout is not None:
            aa = u[:, None] * aa * u
        if aa is not None and self._drops:
            aa *= both_kept(now.dropout, K)
        return MeanStep(G, jnp.zeros(K), aa, extras or None)

    @for_any_state
    def error(self, state: State, alpha: Any = 0) -> Float[Array, ""]:
        check_state(self, state)
        return self._half_squared_difference(state, alpha)

    def _exact_loss(self, state: State, alpha: Any) -> Float[Array, ""]:
        return self._half_squared_difference(state, alpha) + self.at(alpha).noise_std ** 2 / 2

    def _half_squared_difference(self, state: State, alpha: Any) -> Float[Array, ""]:
        C, (s, thresholds) = state.covariance, self.at(alpha)._layer(state)
        s = s * chances(self.at(alpha).dropout, *self.shape) if self._drops else s
        if self._is_exact(state):
            I2 = CLOSED_FORMS[self.activation].I2(self._products(C, thresholds))
            return at_least(jnp.sum(s[:, None] * s * I2) / 2, 0)
        return at_least(self._network().error(C, s, thresholds), 0)

    def _products(self, C: Array, thresholds: Array) -> Array:
        """⟨(x − θ)(x − θ)ᵀ⟩. Of the closed forms, only the linear one allows thresholds."""
        return C + thresholds[:, None] * thresholds if self._is_linear else C

    def borders(self, state: State) -> list[Array]:
        # Only the students' slopes make the step jump.
        kinks, thresholds = self._units()[0].kinks, self._layer(state)[1]
        return [*(thresholds[: self.K, None] + kinks), *[jnp.zeros(0)] * self.M]

    def _check_simulable(self) -> None:
        if self.small_eta:
            raise ValueError(
                "a model with small_eta=True cannot be simulated, since real steps have the η² "
                "term. Rescale it by a small factor such as f = 0.05: simulate "
                "model.replace(small_eta=False, eta=f * model.eta, delta=f * model.delta, "
                "gamma=f * model.gamma) at the times alphas / f. Scale readout_eta and "
                "threshold_eta by f too, and the times of schedules and switches by 1 / f"
            )

    def _trained(self) -> dict[str, Any]:
        """The starting values of the readout and the thresholds, if they are trained."""
        rates = {"readout": (self.readout_eta, 1.0), "thresholds": (self.threshold_eta, 0.0)}
        return {
            k: np.full(self.K, x) for k, (rate, x) in rates.items() if not isinstance(rate, Zero)
        }

    def _units(self) -> tuple[Unit, Unit]:
        student, teacher = unit(self.activation, self.kinks), self.teacher_activation
        return student, student if teacher is None else unit(teacher, self.kinks)

    def _network(self) -> Network:
        return Network(*self._units(), self.K, order_or(self, self._first_order()))

    def _layer(self, state: State) -> tuple[Float[Array, " K+M"], Float[Array, " K+M"]]:
        """Each unit's weight in τ − y, and its threshold."""

        def or_default(values: Any, count: int, default: float) -> Any:
            return np.full(count, default) if values is None else jnp.asarray(values)

        s = -or_default(state.readout, self.K, 1.0), or_default(self.teacher_readout, self.M, 1.0)
        shifts = (
            or_default(state.thresholds, self.K, 0.0),
            or_default(self.teacher_thresholds, self.M, 0.0),
        )
        return jnp.concatenate(s), jnp.concatenate(shifts)


def _weighted(example: Example, state: State) -> tuple[Array, Any]:
    """The students' fields less their thresholds, and their readout."""
    h = example.h if state.thresholds is None else example.h - state.thresholds
    return h, 1 if state.readout is None else state.readout
