"""Checks that a stream's targets and inputs have the sizes that a model's world gives them.

A loss that is too large looks like drift, whatever its cause. So an offset or another unit of y
would pass for a larger δ, and the curve would fit as well as ever.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import Numbers, State
from .._core.step import Example, inputs_of
from .._core.world import layout_of, shares_of
from .._jax.program import HostProgram
from .._results.replayed import Replay
from .._user_code.streams import Targets, targets_of

SIGNIFICANT = 4.5  # standard errors, which chance exceeds once in 150,000 times
_POINTS = 2**15  # quasi-random examples, whose means are right to about 10⁻⁴
_TIMES = 16  # at which a world that changes is looked at
_BLOCKS = 20  # whose scatter shows what slow changes add to the error of a mean
# A stream's inputs may differ from the model's by this share in their mean square, which acts as
# that share of η does; and by this share in the spread of their spectrum.
_OTHER_SIZE, _OTHER_SPREAD = 0.02, 0.05


def check_world(models: Sequence[AbstractModel], result: Replay) -> None:
    """Raises unless the stream's moments lie among those of these models."""
    assert result.each_row is not None
    last, targets = int(result.bookmark.visited), targets_of(models[0])
    middles = (np.arange(_TIMES) + 1 / 2) / _TIMES if models[0].timeline else np.ones(1)
    alphas = (last - result.count * middles) / result.N
    normals = _normals(models[0].shape[1] + models[0].noises)
    expected = [_moments(model, targets, alphas, normals, result.N) for model in models]
    of_targets, squares, means, spreads = (np.array(x) for x in zip(*expected, strict=True))
    _check_size_of_inputs(result, squares, means.max())
    _check_spread_of_inputs(result, spreads, (means / squares).max())
    _check_targets(result, of_targets)


def _check_targets(result: Replay, expected: np.ndarray) -> None:
    y = np.asarray(result._rows().targets)
    terms = np.asarray(_terms(y, len(result.labels or ())))
    observed, blocks = terms.mean(axis=0), [x.mean(axis=0) for x in np.array_split(terms, _BLOCKS)]
    noise = np.maximum(terms.var(axis=0) / len(y), np.var(blocks, axis=0, ddof=1) / _BLOCKS)
    nearest = np.clip(observed, expected.min(axis=0), expected.max(axis=0))
    if np.all(abs(observed - nearest) <= SIGNIFICANT * np.sqrt(noise)):
        return
    if result.labels:
        shares = (np.array2string(x, precision=3) for x in (observed, nearest))
        cause = "its labels have the shares {}, and the model's have {}; set its priors"
        cause = cause.format(*shares)
    else:
        (mean, square), (our_mean, our_square) = observed, nearest
        cause = (
            f"its targets have the mean {mean:.3g} and the standard deviation "
            f"{np.sqrt(square - mean**2):.3g}, and the model's have {our_mean:.2f} and "
            f"{np.sqrt(our_square - our_mean**2):.3g}. The difference would pass for drift. Shift "
            "and rescale y to match, and replay again; or give the model the teachers' size "
            "(teacher_readout) and the noise (noise_std) of this stream"
        )
    raise ValueError(f"fit cannot measure this stream, since {cause}")


def _check_size_of_inputs(result: Replay, expected: np.ndarray, of_means: float) -> None:
    """`expected` has mean squares of an entry, of which the clusters' means give `of_means`."""
    statistics = result.bookmark.scaling
    assert statistics is not None
    rows, first, total, squares, _ = jax.tree.map(np.asarray, statistics)
    if result.encoding.scale:  # which makes constant columns 0
        sizes = 1.0 * (squares > 0)
    else:
        sizes = squares / rows + (first + total / rows) ** 2
    observed, nearest = sizes.mean(), np.clip(sizes.mean(), expected.min(), expected.max())
    chance = SIGNIFICANT * np.sqrt(2 / (rows * len(sizes)))
    centring = of_means if result.encoding.scale else 0
    if abs(observed - nearest) > (_OTHER_SIZE + chance) * nearest + centring:
        raise ValueError(
            f"fit cannot measure this stream, since the learner's inputs have the mean square "
            f"{observed:.3g}, and the model's have {nearest:.3g}. Change scale=, or give the model "
            "the inputs' variances or spectrum"
        )


def _check_spread_of_inputs(result: Replay, expected: np.ndarray, of_means: float) -> None:
    """`expected` has N tr(C²)/tr(C)² within a cluster, and `of_means` is the clusters' share of the
    mean square. Their means add to the spread, and most if they lie along one direction.
    """
    assert result.input_spread is not None
    observed, stderr = np.asarray(result.input_spread)
    most = expected.max() * (1 + 2 * of_means) + result.N * of_means**2
    nearest = np.clip(observed, expected.min(), most)
    if not abs(observed - nearest) <= _OTHER_SPREAD * nearest + SIGNIFICANT * stderr:
        raise ValueError(
            "fit cannot measure this stream, since its columns are correlated or differ in their "
            f"variances otherwise than the model's: N tr(C²)/tr(C)² is {observed:.3g} for the "
            f"learner's inputs and {nearest:.3g} for the model's, where white ones have 1. Drop "
            "constant columns, or give the model spectrum=Spectrum.of(X) for X as it is learnt"
        )


def _terms(y: Numbers, labels: int) -> Numbers:
    """For each target, whether it is each label; or else the number and its square."""
    return 1.0 * (y[:, None] == np.arange(labels)) if labels else y[:, None] ** np.array([1, 2])


def _normals(count: int) -> np.ndarray:
    from scipy.stats import qmc

    return qmc.MultivariateNormalQMC(np.zeros(count), rng=np.random.default_rng(0)).random(_POINTS)


@HostProgram
def _moments(
    model: AbstractModel,
    targets: Targets,
    alphas: np.ndarray,
    normals: Float[np.ndarray, "points n"],
    N: int,
) -> tuple[Array, ...]:
    """Over those times: the means of `_terms`, an entry's mean square, its part from the clusters'
    means, and the spread of the spectrum.
    """
    K, M = model.shape
    blank = State(np.zeros((K, layout_of(model).teachers)), np.eye(K), **model.start().extras)

    def at_one_time(alpha: Array) -> tuple[Array, ...]:
        now, (priors, means, variances) = model.at(alpha), inputs_of(model, alpha)

        def of_task(view: State, _: object) -> dict[str, object]:
            values, vectors = jnp.linalg.eigh(view.covariance[K:, K:])
            fields = (normals[:, :M] * jnp.sqrt(jnp.maximum(values, 0))) @ vectors.T

            def of_cluster(label: Array) -> Array:
                def target(b: Array, noise: Array) -> Array:
                    example = Example(jnp.zeros(K), b, label, noise)
                    return targets.read(now.target(example, alpha))

                b = means[label] @ view.T + jnp.sqrt(variances[label]) * fields
                y = jax.vmap(target)(b, jnp.asarray(normals[:, M:]))
                return jnp.mean(_terms(y, len(targets.labels or ())), axis=0)

            terms = priors @ jax.lax.map(of_cluster, jnp.arange(len(priors), dtype=np.int32))
            lengths = priors @ jnp.sum(means @ view.T * means, axis=1)
            return {"error": jnp.zeros(()), "observables": {"terms": terms, "lengths": lengths}}

        found = measure(model, blank, alpha, of_task)["observables"]
        v, f, _ = shares_of(now)
        of_means, spread = found["lengths"] / N, jnp.asarray(v**2 @ f / (v @ f) ** 2)
        return found["terms"], priors @ variances * (v @ f) + of_means, of_means, spread

    return tuple(x.mean(axis=0) for x in jax.lax.map(at_one_time, alphas))
