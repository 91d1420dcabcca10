"""Estimates how rare the steps that matter are, from the steps that a run's leaps have sampled.

A leap replaces a sum of many steps by noise of the same variance. That is right only if many steps
contribute to the sum. The *rarity* is the number of steps for each one that does, an effective
event. It is about 3 for most learners, and about 1/p if only the share p of the examples teaches.

Each entry of the state is judged separately, since an optimiser's number may be tiny and still set
the rate. All arrays have a last axis of runs.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Entries = Float[Array, "n runs"]
Samples = Float[Array, "n samples runs"]

# The sums forget the past within this many of the flow's fastest times, so that they follow the
# state. But they keep at least the samples of this many leaps, or they would scatter too much.
_MEMORY, _LEAST_LEAPS = 2, 6
# Up to this size of Kish's ratio, a large kurtosis is put down to a chance outlier. An extra gets
# less credit than an overlap: it may be a running mean that sets the rate, and that one rare step
# multiplies.
_ORDINARY_OVERLAP, _ORDINARY_EXTRA = 9, 5.5
# The samples miss the flow if the square of their sum is this many times the sum of their squares.
# By chance that ratio is about 1. It is at most their number, so fewer samples prove nothing.
_MISSED = 24


class Residuals(NamedTuple):
    """The means over one leap's sampled steps, after the flow has been subtracted from each."""

    mean: Entries
    size: Entries  # the mean absolute value
    square: Entries
    fourth: Entries
    smallest: Entries  # the least absolute value
    rounding: Entries  # the size of their rounding errors

    @classmethod
    def of(cls, each: Samples, rounding: Entries) -> "Residuals":
        sizes = abs(each)
        mean, size, square, fourth = (x.mean(axis=1) for x in (each, sizes, each**2, each**4))
        return cls(mean, size, square, fourth, sizes.min(axis=1), rounding)


class Tails(NamedTuple):
    """Fading sums of the `Residuals` of a run's leaps.

    Each residual is divided by the typical size at its time. Otherwise the first steps of a
    converging run would pass for rare events.
    """

    scale: Entries  # that typical size; 0 stands for an unknown one
    means: Entries
    sizes: Entries
    squares: Entries
    fourths: Entries  # with the squares of the weights
    leaps: Float[Array, " runs"]  # the sum of the weights

    def with_leap(self, new: Residuals, duration: Float[Array, " runs"]) -> "Tails":
        """Adds the residuals of a leap that lasts for that many of the flow's fastest times."""
        # With the rounding errors added, an entry that has no noise does not count as rare.
        typical, square = new.size + new.rounding, new.square + new.rounding**2
        # If even the smallest residual exceeds the scale, then the scale has grown.
        scale = jnp.where(
            self.scale > 0, jnp.maximum(self.scale, new.smallest + new.rounding), typical
        )
        kept = 1 - jnp.fmin(duration / _MEMORY, 1 / _LEAST_LEAPS)
        return Tails(
            jnp.sqrt(scale * typical),
            kept * self.means + new.mean / scale,
            kept * self.sizes + typical / scale,
            kept * self.squares + square / scale**2,
            kept**2 * self.fourths + (new.fourth + new.rounding**4) / scale**4,
            kept * self.leaps + 1,
        )

    def rarity(self, samples: int, overlaps: int) -> Float[Array, " runs"]:
        """The largest rarity among the entries, if each leap has that many samples. The first
        entries are that many overlaps, and the others are extras.

        It is infinite if the samples are too few, or if their mean is not the flow. Then some steps
        may matter that are too rare to have been sampled.
        """
        is_seen = samples * self.means**2 < _MISSED * self.squares
        is_seen &= samples * self.leaps > _MISSED
        # Before that can be proved, a lopsided sample hints at steps that it lacks.
        balance = 1 - (self.means / self.sizes) ** 2
        # For residuals r, (Σ|r|)²/Σr² is Kish's effective sample size, and (Σr²)²/Σr⁴ is the same
        # for their squares. The second shows whether the samples have the whole variance, but it
        # scatters far more. The factor 2 is for the squared weights, whose sum is half as large.
        kish = self.leaps * self.squares / (balance * self.sizes) ** 2
        kurtosis = 2 * self.leaps * self.fourths / (balance * self.squares) ** 2
        is_overlap = jnp.arange(len(kish))[:, None] < overlaps
        ordinary = jnp.where(is_overlap, _ORDINARY_OVERLAP, _ORDINARY_EXTRA)
        each = jnp.maximum(kish, jnp.minimum(kurtosis, kish * (kish / ordinary) ** 2))
        return jnp.max(jnp.where(is_seen, each, jnp.inf), axis=0)
