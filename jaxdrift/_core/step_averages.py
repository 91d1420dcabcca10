"""The averages of a learner's step and loss by quadrature, and which nodes those take."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages.node_sets import MANY, Fields, Fixed, Scattered, Split
from .._averages.quadrature import places
from .authorship import overrides
from .dry_runs import use_of_fields
from .state import State, gram_of, has_white_teachers
from .step import Averages, Example, Learner, Nodes, has_target, inputs_of, loss_of, step_of
from .traits import LEAST_POINTS

Rule = Split | Scattered | Fixed

# The default order by the number of dimensions. With more, it is a number of quasi-random points.
_ORDERS, _POINTS = {1: 32, 2: 32, 3: 20, 4: 10, 5: 8}, 2**15
MOST_NODES = 3e7
_FEW_STUDENTS = 4
# A lattice resolves a step if one with this share of its order agrees with it this closely.
_COARSER, _AGREES = 0.7, 1e-2
_ROUNDING = 1e-14  # by which two averages of zero may differ
# For the covariance of a step, a product of rules serves up to this many fields and noises. More
# take points in each cluster, and a smooth step on many clusters needs fewer of those.
_FEW_FIELDS = 2
_SOBOL_POINTS, _FEWER_POINTS, _MANY_CLUSTERS = 2**15, 2**12, 2


def fields_of(model: Learner) -> Fields:
    K, M = model.shape
    every = Fields(K, M, model.noises)
    if every.dimensions < MANY:
        return every
    return every._replace(reads_b=use_of_fields(model).reads_b)


def order_of(model: Learner) -> int:
    if model.order:
        return model.order
    fields = fields_of(model)
    # A noise has half the nodes of a field, so with two of them a step may still jump.
    if fields.dimensions == 6 and fields.noises > 1 and not is_smooth(model, model.start()):
        return _ORDERS[5]
    return _ORDERS.get(fields.dimensions, _POINTS)


def is_affordable(model: Learner) -> bool:
    order, fields = order_of(model), fields_of(model)
    product = (2 * order) ** fields.dimensions / 2**fields.noises
    return order >= LEAST_POINTS or product <= MOST_NODES


def check_affordable(model: Learner) -> None:
    if not is_affordable(model):
        raise ValueError(
            f"a quadrature of order {order_of(model)} over {fields_of(model).dimensions} fields "
            f"and noises is too large; lower order, give a number of quasi-random points such as "
            f"order={_POINTS}, or give {type(model).__name__} closed-form averages"
        )


def rule_of(model: Learner, state: State) -> Split | Fixed:
    order, fields = order_of(model), fields_of(model)
    if order >= LEAST_POINTS:
        return Fixed.quasi_random(fields, order)
    if fields.dimensions >= MANY and is_smooth(model, state):
        return Fixed.lattice(fields, order, orthonormal=has_white_teachers(state))
    return Split(fields, order)


def is_smooth(model: Learner, state: State) -> bool:
    """Whether the step has no jumps or kinks, by the user's `borders` or else by its trace."""
    if not any(callable(x) or np.size(x) for x in model.borders(state)):
        return True
    return not overrides(model, "borders") and use_of_fields(model).is_smooth


def _by_its_rule(average: Callable[[Rule], Any], model: Learner, state: State, judged: Any) -> Any:
    """average(rule) with the model's rule. If judged(result) differs on a coarser lattice, the step
    is too steep for a lattice, as for long students, and the `Split` rule takes over.
    """
    rule = rule_of(model, state)
    found, order = average(rule), order_of(model)
    if isinstance(rule, Split) or order >= LEAST_POINTS:
        return found
    coarse = Fixed.lattice(rule.fields, max(2, round(_COARSER * order)), orthonormal=True)
    ours, theirs = jax.lax.stop_gradient((judged(found), judged(average(coarse))))
    resolved = jnp.max(abs(ours - theirs)) <= _AGREES * jnp.max(abs(ours)) + _ROUNDING
    return jax.lax.cond(resolved, lambda: found, lambda: average(Split(rule.fields, order)))


def default_averages(model: Learner, state: State, alpha: ArrayLike) -> Averages:
    check_affordable(model)
    average = functools.partial(averages, model, state, alpha)
    return _by_its_rule(average, model, state, lambda found: found.aa)


def averages(
    model: Learner, state: State, alpha: ArrayLike, rule: Rule, piece: Array | None = None
) -> Averages:
    """The step's averages by that rule. With a `piece`, only that piece's share of them."""

    def sums(weights: Array, examples: Example, variance: Array) -> Averages:
        a, c, extras = _along_nodes(step_of, model, examples, state, alpha)
        weighted = jax.lax.optimization_barrier(a * weights)
        ax = jnp.hstack([_products(weighted, x) for x in (examples.h, examples.b)])
        c, extras = jax.tree.map(lambda x: x @ weights, (c, extras))
        return Averages(ax, c, variance * _products(weighted, a), extras)

    return _sum_over_nodes(sums, model, state, alpha, rule, piece=piece)


def default_mean_loss(model: Learner, state: State, alpha: ArrayLike) -> Float[Array, ""]:
    return _by_its_rule(functools.partial(mean_loss, model, state, alpha), model, state, abs)


def mean_loss(
    model: Learner, state: State, alpha: ArrayLike, rule: Rule, piece: Array | None = None
) -> Float[Array, ""]:
    """The mean of `loss` by that rule. With a `piece`, only that piece's share of it."""

    def sums(weights: Array, examples: Example, _: Array) -> Array:
        return _along_nodes(loss_of, model, examples, state, alpha) @ weights

    return _sum_over_nodes(sums, model, state, alpha, rule, piece=piece)


def coefficients(model: Learner, state: State, alpha: ArrayLike) -> Float[Array, "K K+M"]:
    """G = ⟨v ∂a/∂x⟩ + ⟨a mean⟩. The derivative is that in the fields' mean, so jumps count."""

    def average(rule: Rule) -> Array:
        shifted = functools.partial(_mean_a, model, state, alpha, rule)
        G, along_means = jax.jacfwd(shifted, has_aux=True)(jnp.zeros(sum(model.shape)))
        return G.at[:, model.shape[0] :].add(along_means)

    return _by_its_rule(average, model, state, lambda G: G)


def on_means(model: Learner, state: State, alpha: ArrayLike) -> Float[Array, "K M"]:
    """⟨a mean⟩."""
    return _by_its_rule(lambda rule: _mean_a(model, state, alpha, rule)[1], model, state, abs)


def _mean_a(
    model: Learner, state: State, alpha: ArrayLike, rule: Rule, shift: Array | int = 0
) -> Any:
    """⟨a⟩ and ⟨a mean⟩."""
    means = inputs_of(model, alpha).means

    def sums(weights: Array, examples: Example, _: Array) -> tuple[Array, Array]:
        mean_a = _along_nodes(step_of, model, examples, state, alpha).a @ weights
        return mean_a, mean_a[:, None] * means[examples.label[0]]

    return _sum_over_nodes(sums, model, state, alpha, rule, shift)


def default_nodes(model: Learner, state: State, alpha: ArrayLike) -> Nodes:
    """Nodes for the covariance of a step, in all clusters, along a first axis."""
    if sum(model.shape) + model.noises <= _FEW_FIELDS and order_of(model) < LEAST_POINTS:
        rule = rule_of(model, state)
    else:
        smooth, clusters = is_smooth(model, state), len(inputs_of(model).priors)
        points = _FEWER_POINTS if smooth and clusters > _MANY_CLUSTERS else _SOBOL_POINTS
        rule = Scattered(points, is_smooth=smooth)

    def cluster(label: Array) -> Nodes:
        weights, examples, variance = _piece(model, state, alpha, rule, label, 0, 0)
        return Nodes(weights, jax.tree.map(jnp.transpose, examples), variance + 0 * weights)

    return jax.vmap(cluster)(_labels(model, alpha)).flattened()


def _labels(model: Learner, alpha: ArrayLike) -> Array:
    return jnp.arange(len(inputs_of(model, alpha).priors), dtype=np.int32)


def _along_nodes[Result](
    method: Callable[[Learner, Example, State, ArrayLike], Result],
    model: Learner,
    examples: Example,
    state: State,
    alpha: ArrayLike,
) -> Result:
    """The method's result for each example, along a last axis."""

    def one(example: Example) -> Result:
        return method(model, example, state, alpha)

    return jax.vmap(one, -1, -1)(examples)


def _products(X: Float[Array, "K nodes"], Y: Float[Array, "n nodes"]) -> Float[Array, "K n"]:
    """X Yᵀ. A library's product of matrices is slow if they have few rows."""
    return jnp.stack([Y @ x for x in X]) if len(X) <= _FEW_STUDENTS else X @ Y.T


def _sum_over_nodes(
    sums: Any,
    model: Learner,
    state: State,
    alpha: ArrayLike,
    rule: Rule,
    shift: Array | int = 0,
    piece: Array | None = None,
) -> Any:
    """The total of sums(weights, examples, variance) over the clusters and the rule's pieces."""
    labels = _labels(model, alpha)
    pieces = jnp.arange(rule.pieces) if piece is None else jnp.reshape(piece, 1)

    def one(both: tuple[Array, Array]) -> Any:
        return sums(*_piece(model, state, alpha, rule, *both, shift))

    if len(labels) * len(pieces) == 1:
        return one((labels[0], pieces[0]))
    each = jax.lax.map(one, (jnp.repeat(labels, len(pieces)), jnp.tile(pieces, len(labels))))
    return jax.tree.map(lambda x: jnp.sum(x, axis=0), each)


def _piece(
    model: Learner,
    state: State,
    alpha: ArrayLike,
    rule: Rule,
    label: Array,
    index: Array | int,
    shift: Array | int,
) -> tuple[Array, Example, Array]:
    """Weights, examples along a last axis, and the variance, for one piece of one cluster.

    The fields are moved by that variance times `shift`.
    """
    prior, mean, variance = (x[label] for x in inputs_of(model, alpha))
    (K, M), C, noises = model.shape, state.covariance, model.noises
    centre = jnp.sum(mean[:, None] * gram_of(state)[K:], axis=0) + variance * shift
    centre = jnp.pad(centre, (0, noises))
    borders = [*(declared := model.borders(state)), *[()] * (len(centre) - len(declared))]

    def centred(j: int, earlier: Array | None = None) -> Array:
        return places(borders[j], earlier if earlier is None else earlier + centre[:j]) - centre[j]

    about_centre = [
        functools.partial(centred, j) if callable(x) else centred(j) for j, x in enumerate(borders)
    ]
    x, weights = rule.piece(
        jax.scipy.linalg.block_diag(variance * C, jnp.eye(noises)), about_centre, index
    )
    x += centre[:, None]
    # A learner that reads a target which only a stream can give it has no averages.
    target = None if has_target(model) else jnp.full(len(weights), jnp.nan)
    examples = Example(x[:K], x[K : K + M], jnp.full(len(weights), label), x[K + M :], target)
    return prior * weights, examples, variance
