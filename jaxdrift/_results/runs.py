"""Simulated runs at finite N, and the data that they learn from."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from .._checks import NONNEGATIVE
from .._models.state import EndOfRuns, State
from .base import AbstractOverlaps, AbstractResult, Variables, quantity_dims, short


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

        def renumbered(name: str, x: Array) -> Array:
            dims = quantity_dims(self.model, name, x.shape[self.error.ndim :])
            for axis in (i for i, dim in enumerate(dims) if dim in ("student", "other_student")):
                shape = [order.shape[-1] if i == axis else 1 for i in range(len(dims))]
                index = order.reshape(*order.shape[:-1], 1, *shape)
                x = jnp.take_along_axis(x, index, axis=axis - len(dims))
            return x

        carry = self.resume.carry
        carry = None if carry is None else carry.renumber(order)
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        changes: dict[str, Any] = {name: renumbered(name, fields[name]) for name in ("R", "Q")}
        for name in "observables", "extras":
            changes[name] = {key: renumbered(key, x) for key, x in fields[name].items()}
        changes["resume"] = self.resume._replace(carry=carry)
        return type(self)(**fields | changes)

    def escape_time(self, threshold: Any) -> Float[Array, " runs"]:
        """The α of each run's last upward crossing of that specialisation.

        It is interpolated between the recorded times. It is `inf` for a run that never crosses
        and ends below, the first time for one that is never below, and NaN for one that diverged.
        """
        threshold = NONNEGATIVE.scalar("threshold", threshold)
        S, alpha = self.specialization, self.alpha[..., None, :]
        S, alpha = (jnp.concatenate([x[..., :1], x], axis=-1) for x in (S, alpha))
        before, after = S[..., :-1], S[..., 1:]
        rises = (before < threshold) & (after >= threshold)
        share = (threshold - before) / jnp.where(rises, after - before, 1)
        crossings = jnp.where(rises, alpha[..., :-1] + share * jnp.diff(alpha), -jnp.inf)
        uncrossed = jnp.where(S[..., -1] >= threshold, alpha[..., 0], jnp.inf)
        time = jnp.where(rises.any(axis=-1), crossings.max(axis=-1), uncrossed)
        return jnp.where(jnp.isnan(S[..., -1] + threshold), jnp.nan, time)

    def check_quadrature(self, flow: bool = False) -> None:
        # The steps are exact, and only the recorded error is an average.
        super().check_quadrature(flow)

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
