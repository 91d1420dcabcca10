"""Simulated runs at finite N, and the data that they learn from."""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._base.checks import NONNEGATIVE, is_traced, warn
from .._base.input_table import TableNote
from .._core.bands import Layout
from .._core.functions import Missing
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import EndOfRuns, RandomStart, Start, State
from .._core.timeline import made_among
from .._jax.derivatives import without_derivative
from .axes import dims_of_extras, in_order, renumber_state
from .base import AbstractResult, Variables, error_name, short
from .carries import Carry, Weights
from .curve import Curve
from .quantities import AbstractOverlaps


class Paused(eqx.Module):
    """The engine's state of earlier runs at the time `alpha`, from which later runs continue."""

    alpha: Float[Array, ""]
    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    carry: Carry | None
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)
    dtype: str = eqx.field(static=True)
    shape: tuple[int, int] = eqx.field(static=True)
    runs: int = eqx.field(static=True)
    # The switches that the earlier runs have made, if the later runs' model has any.
    made: Float[Array, "switches 2"] | None = None
    # None stands for the plain `Layout(*shape)`.
    layout: Layout | None = eqx.field(default=None, static=True)


# A start of runs as a result holds it. With the model and the seed it reproduces them.
type RecordedStart = Start | RandomStart | Paused


class Runs(AbstractOverlaps):
    """`error` (runs, T), `R` (runs, T, K, M), `Q` and `specialization` at the times `alpha`.

    Each record is taken after `examples` = round(αN) examples. For LVQ there is `class_errors`
    (runs, T, 2) too. `status` and `ok` have one entry for each run.

    >>> runs = jd.simulate(jd.LVQ(eta=1, delta=0.1), [0, 5], N=100, runs=64)
    >>> runs.R.shape, runs.examples.tolist()
    ((64, 2, 2, 2), [0, 500])
    """

    alpha: Float[Array, " T"]
    examples: Int[Array, " T"]
    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    # The engine's own state, from which the runs go on exactly. Real vectors are kept on request.
    carry: Carry | None
    start: RecordedStart
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)
    # The shape and the digest of the table of inputs that the runs learnt from, if any.
    input_table: TableNote | None = eqx.field(default=None, static=True)

    noted: ClassVar = "N", "engine", "seed"

    @property
    def paused(self) -> Paused:
        """The runs at their last time, without their records."""
        layout = self.hidden_overlaps and self.hidden_overlaps.layout
        return Paused(
            alpha=self.alpha[..., -1],
            seed=self.seed,
            first_run=self.first_run,
            carry=self.carry,
            N=self.N,
            engine=self.engine,
            dtype=self.error.dtype.name,
            shape=self.model.shape,
            runs=self.code.shape[-1],
            layout=None if layout == Layout(*self.model.shape) else layout,
        )

    @property
    def made(self) -> Array:
        """The switches made up to the last example, in the form that `Switch.ahead` takes."""
        last = self.examples[..., -1:]
        return made_among(self.model.switches, lambda alpha: jnp.round(alpha * self.N) <= last)

    @property
    def final(self) -> State:
        """The last state of each run, as a batch. Runs from there take new random numbers."""
        seeds = jnp.broadcast_to(self.seed[..., None], self.code.shape).astype(float)
        return EndOfRuns(self._last(), seeds, bool(self.input_table))

    @property
    def W(self) -> Float[Array, "runs K N"] | None:
        """The students at the end, or with `Averaging` their average, if `keep_weights=True`."""
        if not isinstance(self.carry, Weights):
            return None
        return self.carry.W[..., : self.R.shape[-2], :]

    @property
    def B(self) -> Float[Array, "runs M N"] | None:
        """The teachers of all tasks at the end, with `keep_weights=True`."""
        if not isinstance(self.carry, Weights):
            return None
        if self.hidden_overlaps is None:
            return self.carry.B
        teachers = self.hidden_overlaps.teachers[..., -1, :, :]
        return jnp.matmul(teachers, self.carry.B, precision="highest")

    def aligned(self, to: Curve | None = None) -> Self:
        """Each run's students renumbered to match the teachers, so that R and Q can be averaged.

        The numbering is the one with the largest Σ R_ii at the last time, and holds for the whole
        run. Students beyond M come last. With K < M they are sorted by their teachers, who may be
        others in each run. With tasks it goes by the one that ends with the largest weight. LVQ's
        prototypes have labels and keep their numbers.

        Given a `Curve`, the numbering is the one whose R is nearest to that curve's at all times.
        """
        if not self.model.exchangeable:
            return self
        fits = self._heaviest()[..., -1, :, :] if to is None else self._fits_to(to)
        numbering = jnp.vectorize(_match_teachers, signature="(k,m)->(k)")(fits)
        dims = dims_of_extras(self.model, self._states())
        state = renumber_state(self._states(), numbering[..., None, :], dims)
        carry = None if self.carry is None else self.carry.renumber(numbering, dims)
        changes = {"R": state.R, "Q": state.Q, "extras": state.extras, "carry": carry}
        changes["observables"] = self._observe_anew(state, numbering[..., None, :])
        return dataclasses.replace(self, hidden_overlaps=state._hidden, **changes)

    def _fits_to(self, curve: Curve) -> Float[Array, "runs K K"]:
        """How well each student of a run matches each of the curve's."""
        if not isinstance(curve, Curve) or curve.R.shape[1:] != self.R.shape[-2:]:
            raise ValueError(
                f"to must be one Curve with R of shape {self.R.shape[-2:]}, got {curve!r}"
            )
        nearest = abs(self.alpha[..., None] - curve.alpha).argmin(axis=-1)
        return jnp.einsum("...rtim,...tkm->...rik", self.R, curve.R[nearest])

    def _observe_anew(self, state: State, numbering: Array) -> dict[str, Array]:
        """The observables of the renumbered states, from the model if its code is at hand."""
        if not self.observables:
            return {}
        parts = jax.tree.leaves(list(vars(self.model).values()), is_leaf=callable)
        if self.input_table or any(isinstance(x, Missing) for x in (self.model, *parts)):
            return {name: self._renumber_observable(name, numbering) for name in self.observables}

        def observe(model: AbstractModel, state: State, alpha: Array) -> dict[str, Array]:
            return measure(model, state, alpha)["observables"]

        every = jax.vmap(jax.vmap(observe, (None, 0, 0)), (None, 0, None))
        for _ in self.batch:
            every = jax.vmap(every)
        found = every(self.model, state, self.examples / self.N)
        return {name: found[name].astype(x.dtype) for name, x in self.observables.items()}

    def _renumber_observable(self, name: str, numbering: Array) -> Array:
        values, dims = self.observables[name], self.model.observable_dims.get(name)
        dims = ("task",) if name == "task_errors" and self.hidden_overlaps else dims
        if dims is None and self.model.shape[0] in values.shape[self.error.ndim :]:
            warn(
                f"{name} is NaN in the aligned runs, as a saved result does not say how it goes "
                "with the students, nor do runs on data; align the runs before you save them, or "
                "declare its axes in observable_dims"
            )
            return values * jnp.nan
        return in_order(values, dims or (), numbering)

    def escape_time(self, threshold: ArrayLike) -> Float[Array, " runs"]:
        """The α of each run's last upward crossing of that specialisation.

        With one teacher it is that of the overlap: the mean over students of |R_i1|.
        It is interpolated between the recorded times. It is `inf` for a run that never crosses
        and ends below, the first time for one that is never below, and NaN for one that diverged.
        Its derivative is NaN, since the last crossing moves by jumps.
        """
        threshold = NONNEGATIVE.scalar("threshold", threshold)
        R = self._heaviest()
        S = self.specialization if R.shape[-1] > 1 else abs(R[..., 0]).mean(axis=-1)
        alpha = self.alpha[..., None, :]
        S, alpha = (jnp.concatenate([x[..., :1], x], axis=-1) for x in (S, alpha))
        before, after = S[..., :-1], S[..., 1:]
        rises = (before < threshold) & (after >= threshold)
        share = (threshold - before) / jnp.where(rises, after - before, 1)
        crossings = jnp.where(rises, alpha[..., :-1] + share * jnp.diff(alpha), -jnp.inf)
        uncrossed = jnp.where(S[..., -1] >= threshold, alpha[..., 0], jnp.inf)
        time = jnp.where(rises.any(axis=-1), crossings.max(axis=-1), uncrossed)
        time += without_derivative(np.True_, S.sum(axis=-1) + threshold) if is_traced(time) else 0
        return jnp.where(jnp.isnan(S[..., -1] + threshold), jnp.nan, time)

    def variables(self) -> Variables:
        variables = self.overlap_variables("run", "alpha") | {"status": (("run",), self.code)}
        if self.W is not None:
            variables["W"] = ("run", "student", "component"), self.W
            variables["B"] = ("run", "teacher", "component"), self.B
        return variables

    def coordinates(self) -> Variables:
        run = self.first_run[..., None] + jnp.arange(self.code.shape[-1])
        return {"alpha": (("alpha",), self.alpha), "run": (("run",), run)}

    def summary(self) -> str:
        last = np.asarray(self.error[:, -1])[np.asarray(self.ok)]
        text = f"{len(self.code)} at N = {self.N}, up to α = {short(self.alpha[-1])}"
        if len(last):
            text += f", last {error_name(self.input_table)} {short(last.mean())}"
        if len(last) > 1:
            text += f" ± {last.std(ddof=1) / len(last) ** 0.5:.2g}"
        if len(last) and "test_error" in self.observables:
            text += f", test error {short(np.nanmean(self.test_error[:, -1]))}"
        return text + (f", {len(self.code) - len(last)} failed" if not self.ok.all() else "")


@jax.jit
def _match_teachers(R: Float[Array, "K M"]) -> Int[Array, " K"]:
    import optax  # here, so that a simulation need not wait for this import

    K, M = R.shape
    student, teacher = optax.assignment.hungarian_algorithm(-jnp.nan_to_num(R))
    return jnp.argsort((M + jnp.arange(K)).at[student].set(teacher))


class Stream(AbstractResult):
    """Drifting data: `inputs` (examples, N), `targets` (examples) and the last teachers `B`.

    `W` (K, N) are the students that a run on these data starts from, and `teachers` (T, M, N) the
    teachers at the times `alpha`, if any were asked for. With several tasks, `tasks` (examples)
    gives each example's task, and the teachers of all tasks are included.

    >>> stream = jd.sample(jd.LVQ(eta=1, delta=0.1), N=200, examples=300)
    >>> stream.inputs.shape, stream.targets.shape, stream.B.shape
    ((300, 200), (300,), (2, 200))
    """

    inputs: Float[Array, "examples N"]
    targets: Array
    B: Float[Array, "M N"]
    seed: Int[Array, ""]
    tasks: Int[Array, " examples"] | None = None
    W: Float[Array, "K N"] | None = None  # None if N leaves no room for them
    alpha: Float[Array, " T"] | None = None
    teachers: Float[Array, "T M N"] | None = None
    input_table: TableNote | None = eqx.field(default=None, static=True)

    def variables(self) -> Variables:
        variables = {
            "tasks": (("example",), self.tasks),
            "inputs": (("example", "component"), self.inputs),
            "targets": (("example",), self.targets),
            "B": (("teacher", "component"), self.B),
            "W": (("student", "component"), self.W),
            "teachers": (("alpha", "teacher", "component"), self.teachers),
        }
        return {name: x for name, x in variables.items() if x[1] is not None}

    def summary(self) -> str:
        return "{} examples at N = {}".format(*self.inputs.shape)
