"""Each engine's own form of its runs' state. A result keeps it, so that runs continue exactly."""

from typing import NamedTuple

from jaxtyping import Array, Float

from .axes import Dims, in_order


class Overlaps(NamedTuple):
    R: Float[Array, "runs K M"]
    S: Float[Array, "runs K K"]
    extras: dict[str, Array]

    def renumber(self, order: Array, dims: Dims) -> "Overlaps":
        R = in_order(self.R, ("student", "teacher"), order)
        S = in_order(self.S, ("student", "other_student"), order)
        return Overlaps(R, S, _renumbered(self.extras, order, dims))


class Weights(NamedTuple):
    W: Float[Array, "runs rows N"]  # the learner's vectors, of which the first K predict
    B: Float[Array, "runs frame N"]  # the orthonormal frame, which by default is the teachers
    extras: dict[str, Array]

    def renumber(self, order: Array, dims: Dims) -> "Weights":
        extras = _renumbered(self.extras, order, dims)
        return Weights(in_order(self.W, ("student", "component"), order), self.B, extras)


class BandFactors(NamedTuple):
    learner: Float[Array, "runs rows n bands"]
    frame: Float[Array, "runs frame n bands"]
    extras: dict[str, Array]
    sizes: Float[Array, "runs bands"] | None = None  # a continuation must have the same

    def renumber(self, order: Array, dims: Dims) -> "BandFactors":
        extras = _renumbered(self.extras, order, dims)
        learner = in_order(self.learner, ("student", "component", "band"), order)
        return self._replace(learner=learner, extras=extras)


def _renumbered(extras: dict[str, Array], order: Array, dims: Dims) -> dict[str, Array]:
    return {name: in_order(x, dims[name], order) for name, x in extras.items()}
