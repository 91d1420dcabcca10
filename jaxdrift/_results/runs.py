"""Simulated runs at finite N, and the data that they learn from."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from .._checks import NONNEGATIVE, warn
from .._models.base import AbstractModel
from .._models.functions import Missing
from .._models.state import EndOfRuns, State
from .._models.timeline import made_among
from .axes import in_order, renumbered
from .base import AbstractOverlaps, AbstractResult, Variables, short


class Resume(NamedTuple):
    """What a later `simulate` needs to go on unbroken."""

    seed: Int[Array, ""]
    first_run: Int[Array, ""]
    # The overlaps engine's own state, or the weights engine's if it was kept; runs come first.
    carry: Any


class Paused(eqx.Module):
    """Earlier runs' own state at the time `alpha`, from which later ones went on."""

    alpha: Float[Array, ""]
    resume: Resume
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)
    dtype: str = eqx.field(static=True)
    shape: tuple[int, int] = eqx.field(static=True)
    runs: int = eqx.field(static=True)
    # The switches that they have made, if the later ones have any.
    made: Float[Array, "switches 2"] | None = None


class Runs(AbstractOverlaps):
    """`error` (runs, T), `R` (runs, T, K, M), `Q` and `specialization` at the times `alpha`.

    They were recorded after `examples` = round(αN) examples. For LVQ there is `class_errors`
    (runs, T, 2) too. `status` and `ok` have one entry for each run.
    """

    alpha: Float[Array, " T"]
    examples: Int[Array, " T"]
    resume: Resume
    # What they began from. With the model, `seed`, `N` and `engine` it repeats them.
    start: Any
    N: int = eqx.field(static=True)
    engine: str = eqx.field(static=True)

    @property
    def seed(self) -> Int[Array, ""]:
        return self.resume.seed

    @property
    def first_run(self) -> Int[Array, ""]:
        return self.resume.first_run

    @property
    def paused(self) -> Paused:
        own = self.N, self.engine, self.error.dtype.name, self.model.shape, self.code.shape[-1]
        return Paused(self.alpha[..., -1], self.resume, *own)

    @property
    def made(self) -> Array:
        """The switches that they have made, as `Switch.ahead` takes them."""
        last = self.examples[..., -1:]
        return made_among(self.model.switches, lambda alpha: jnp.round(alpha * self.N) <= last)

    @property
    def final(self) -> State:
        """The last state of each run, as a batch. Simulate from it with a new seed."""
        return EndOfRuns(**self._last())

    @property
    def W(self) -> Float[Array, "runs K N"] | None:
        """The students at the end, with `keep_weights=True`."""
        return getattr(self.resume.carry, "W", None)

    @property
    def B(self) -> Float[Array, "runs M N"] | None:
        """The teachers at the end, with `keep_weights=True`."""
        return getattr(self.resume.carry, "B", None)

    def aligned(self) -> Self:
        """Each run's students renumbered to match the teachers, so that R and Q can be averaged.

        The numbering is the one with the largest Σ R_ii at the last time, and holds for the whole
        run. Students beyond M come last. With K < M they are sorted by their teachers, who may be
        others in each run. LVQ's prototypes have labels and keep their numbers.
        """
        if not self.model.exchangeable:
            return self
        order = jnp.vectorize(_matching, signature="(k,m)->(k)")(self.R[..., -1, :, :])
        state = renumbered(State(self.R, self.Q, **self.extras), order[..., None, :])
        carry = self.resume.carry
        resume = self.resume._replace(carry=None if carry is None else carry.renumber(order))
        changes = {"R": state.R, "Q": state.Q, "extras": state.extras, "resume": resume}
        changes["observables"] = self._observed(state, order[..., None, :])
        return dataclasses.replace(self, **changes)

    def _observed(self, state: State, order: Array) -> dict[str, Array]:
        """The observables of the renumbered states, from the model if its code is at hand."""
        if not self.observables:
            return {}
        if isinstance(self.model, Missing):
            return {name: self._reordered(name, order) for name in self.observables}

        def observe(model: AbstractModel, state: State, alpha: Array) -> dict[str, Array]:
            return model.at(alpha).observables(state, alpha)

        every = jax.vmap(jax.vmap(observe, (None, 0, 0)), (None, 0, None))
        for _ in self.batch:
            every = jax.vmap(every)
        found = every(self.model, state, self.examples / self.N)
        return {name: found[name].astype(x.dtype) for name, x in self.observables.items()}

    def _reordered(self, name: str, order: Array) -> Array:
        values, dims = self.observables[name], self.model.observable_dims.get(name)
        if dims is None and self.model.shape[0] in values.shape[self.error.ndim :]:
            warn(
                f"{name} is NaN in the aligned runs, as a saved result does not say how it goes "
                "with the students; align the runs before you save them"
            )
            return values * jnp.nan
        return in_order(values, dims or (), order)

    def escape_time(self, threshold: Any) -> Float[Array, " runs"]:
        """The α of each run's last upward crossing of that specialisation.

        With one teacher it is that of the overlap: the mean over students of |R_i1|.
        It is interpolated between the recorded times. It is `inf` for a run that never crosses
        and ends below, the first time for one that is never below, and NaN for one that diverged.
        """
        threshold = NONNEGATIVE.scalar("threshold", threshold)
        S = self.specialization if self.R.shape[-1] > 1 else abs(self.R[..., 0]).mean(axis=-1)
        alpha = self.alpha[..., None, :]
        S, alpha = (jnp.concatenate([x[..., :1], x], axis=-1) for x in (S, alpha))
        before, after = S[..., :-1], S[..., 1:]
        rises = (before < threshold) & (after >= threshold)
        share = (threshold - before) / jnp.where(rises, after - before, 1)
        crossings = jnp.where(rises, alpha[..., :-1] + share * jnp.diff(alpha), -jnp.inf)
        uncrossed = jnp.where(S[..., -1] >= threshold, alpha[..., 0], jnp.inf)
        time = jnp.where(rises.any(axis=-1), crossings.max(axis=-1), uncrossed)
        return jnp.where(jnp.isnan(S[..., -1] + threshold), jnp.nan, time)

    def variables(self) -> Variables:
        variables = self.overlap_variables("run", "alpha") | {"status": (("run",), self.code)}
        if self.W is not None:
            variables["W"] = ("run", "student", "component"), self.W
            variables["B"] = ("run", "teacher", "component"), self.B
        return variables

    def coordinates(self) -> Variables:
        run = self.resume.first_run[..., None] + jnp.arange(self.code.shape[-1])
        return {"alpha": (("alpha",), self.alpha), "run": (("run",), run)}

    def attributes(self) -> dict[str, Any]:
        seed = np.asarray(self.resume.seed).tolist()
        return super().attributes() | {"N": self.N, "engine": self.engine, "seed": seed}

    def summary(self) -> str:
        last = np.asarray(self.error[:, -1])[np.asarray(self.ok)]
        text = f"{len(self.code)} at N = {self.N}, up to α = {short(self.alpha[-1])}"
        if len(last):
            text += f", last error {short(last.mean())}"
        if len(last) > 1:
            text += f" ± {last.std(ddof=1) / len(last) ** 0.5:.2g}"
        return text + (f", {len(self.code) - len(last)} failed" if not self.ok.all() else "")


@jax.jit
def _matching(R: Float[Array, "K M"]) -> Int[Array, " K"]:
    K, M = R.shape
    student, teacher = optax.assignment.hungarian_algorithm(-jnp.nan_to_num(R))
    return jnp.argsort((M + jnp.arange(K)).at[student].set(teacher))


class Stream(AbstractResult):
    """Drifting data: `inputs` (examples, N), `targets` (examples) and the last teachers `B`."""

    inputs: Float[Array, "examples N"]
    targets: Array
    B: Float[Array, "M N"]
    seed: Int[Array, ""]

    def variables(self) -> Variables:
        return {
            "inputs": (("example", "component"), self.inputs),
            "targets": (("example",), self.targets),
            "B": (("teacher", "component"), self.B),
        }

    def summary(self) -> str:
        return "{} examples at N = {}".format(*self.inputs.shape)
