"""Each engine's own form of its runs' state. A result keeps it, so that runs continue exactly."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.bands import Tracked
from .._core.optax_steps import KEY, OptaxState
from .axes import Dims, in_order


class Carry(Protocol):
    """A pytree of arrays whose first axis is the runs. Each kind has an entry in `kinds.py`."""

    @property
    def extras(self) -> dict[str, Array]: ...

    def renumber(self, numbering: Array, dims: Dims) -> "Carry":
        """The carry with each run's students in that order. `dims` names the extras' axes."""
        ...


class Overlaps(NamedTuple):
    R: Float[Array, "runs K M"]
    S: Float[Array, "runs K K"]
    extras: dict[str, Array]

    def renumber(self, numbering: Array, dims: Dims) -> "Overlaps":
        R = in_order(self.R, ("student", "teacher"), numbering)
        S = in_order(self.S, ("student", "other_student"), numbering)
        return Overlaps(R, S, _renumber_extras(self.extras, numbering, dims))


class Weights(NamedTuple):
    W: Float[Array, "runs rows N"]  # the learner's vectors, of which the first K predict
    B: Float[Array, "runs frame N"]  # the orthonormal frame, which by default is the teachers
    extras: dict[str, Array]
    optax_state: OptaxState | None = None

    def renumber(self, numbering: Array, dims: Dims) -> "Weights":
        def like_W(x: Array) -> Array:
            if x.shape == self.W.shape:
                return in_order(x, ("student", "component"), numbering)
            # Nothing says how another array with K entries goes with the students.
            return x * jnp.nan if numbering.shape[-1] in x.shape[numbering.ndim - 1 :] else x

        state = self.optax_state and {
            name: x if name.endswith(KEY) else like_W(x) for name, x in self.optax_state.items()
        }
        return Weights(
            like_W(self.W), self.B, _renumber_extras(self.extras, numbering, dims), state
        )


class BandFactors(NamedTuple):
    learner: Float[Array, "runs rows n bands"]
    frame: Float[Array, "runs frame n bands"]
    extras: dict[str, Array]
    sizes: Float[Array, "runs bands"] | None = None  # a continuation must have the same

    def renumber(self, numbering: Array, dims: Dims) -> "BandFactors":
        extras = _renumber_extras(self.extras, numbering, dims)
        learner = in_order(self.learner, ("student", "component", "band"), numbering)
        return self._replace(learner=learner, extras=extras)


# The keys of `Leaps.tails` that hold a number for each entry of the state.
TAIL_SUMS = "scale", "means", "sizes", "squares", "fourths"


class Leaps(NamedTuple):
    """The diffusion engine's runs. A record may fall within a leap, which began at the `anchor`."""

    now: Tracked
    anchor: Tracked
    probe: Tracked  # a unit vector that tends to the flow's fastest mode
    position: Int[Array, " runs"]  # of the anchor, in examples; −1 stands for the present
    length: Float[Array, " runs"]  # of the next leap, in α; 0 stands for a first one
    # The steps that a run has sampled beyond its budget. Unlike a float, it outlasts a failure.
    overdraft: Int[Array, " runs"]
    tails: dict[str, Any]  # the fields of `Tails`: a `Tracked` for each of `TAIL_SUMS`, and "leaps"
    digest: Int[Array, " runs"]  # `code_number` of the model that began the leap

    @classmethod
    def begin(cls, state: Tracked) -> "Leaps":
        """Runs that take their first leap from this state."""
        none = jnp.zeros(len(state.bands.Q), int)
        zeros = jax.tree.map(jnp.zeros_like, state)
        tails = dict.fromkeys(TAIL_SUMS, zeros) | {"leaps": none.astype(float)}
        return cls(
            now=state,
            anchor=state,
            probe=zeros,
            position=none - 1,
            length=none.astype(float),
            overdraft=none,
            tails=tails,
            digest=none,
        )

    @property
    def extras(self) -> dict[str, Array]:
        return self.now.extras

    def renumber(self, numbering: Array, dims: Dims) -> "Leaps":
        def one(state: Tracked) -> Tracked:
            R = in_order(state.bands.R, ("student", "teacher", "band"), numbering)
            Q = in_order(state.bands.Q, ("student", "other_student", "band"), numbering)
            return Tracked(
                state.bands._replace(R=R, Q=Q), _renumber_extras(state.extras, numbering, dims)
            )

        now, anchor, probe = map(one, (self.now, self.anchor, self.probe))
        tails = self.tails | {name: one(self.tails[name]) for name in TAIL_SUMS}
        return self._replace(now=now, anchor=anchor, probe=probe, tails=tails)


def _renumber_extras(extras: dict[str, Array], numbering: Array, dims: Dims) -> dict[str, Array]:
    return {name: in_order(x, dims[name], numbering) for name, x in extras.items()}
