"""The terms in which a learner states its inputs and one step, and how its methods are called."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._jax.products import product
from .authorship import (
    LOSS_METHODS,
    STEP_METHODS,
    has_user_code,
    is_current,
    keeps_default,
    overrides,
)
from .configured import AbstractConfigured
from .optimizer import signal_of
from .state import State, gram_of, weighted_covariance_of
from .traits import Traits


class Inputs(NamedTuple):
    """A Gaussian mixture: label σ has probability priors[σ] and ξ ~ N(means[σ] B, variances[σ]).

    >>> two_clusters = Inputs(priors=np.array([0.5, 0.5]), means=np.eye(2), variances=np.ones(2))
    >>> two_clusters.means.shape  # (clusters, M)
    (2, 2)
    """

    priors: Float[Array, " S"]
    means: Float[Array, "S M"]
    variances: Float[Array, " S"]


class _Fields(NamedTuple):
    h: Float[Array, " K"]
    b: Float[Array, " M"]
    label: Int[Array, ""]
    noise: Float[Array, " noises"]
    # In `replay` it is the entry of y. Elsewhere `with_target` asks the learner for it.
    target: Any = None


class Example(_Fields):
    """One input as the learner sees it: h = Wξ, b = Bξ, its cluster's label, standard normal
    noise, and the `target` that the learner is told.

    >>> example = Example(h=np.array([0.3]), b=np.array([-1.2]), label=0, noise=np.zeros(1))
    >>> float(jd.SCM(eta=1, K=1, M=1, activation="linear").target(example, 0))
    -1.2
    """

    __slots__ = ()

    def _replace(self, **fields: Any) -> "Example":  # pyright: ignore[reportIncompatibleMethodOverride]
        """A copy with those fields. Its target is dropped if that followed from one of them."""
        is_stale = fields.keys() & {"b", "label", "noise"}
        dropped: dict[str, Any] = {"target": None} if is_stale else {}
        return Example(**self._asdict() | dropped | fields)


class Step(NamedTuple):
    """w_k ← (1 − γ/N) w_k + (η/N)(a_k ξ − c_k w_k).

    If c is a K × K matrix, Σ_l c_kl w_l takes the place of c_k w_k. `extras[name] / N` is added
    to the state's extra of that name.

    >>> def step(self, example, state, alpha):  # least mean squares, with a bias
    ...     residual = example.b - example.h - state.bias
    ...     return Step(a=residual, extras={"bias": self.eta * residual[0]})
    """

    a: Float[Array, " K"]
    c: Any = 0.0
    extras: Any = None


class Averages(NamedTuple):
    """⟨a_i x_j⟩ with x = (h, b), ⟨c⟩, ⟨v a_i a_k⟩ (None drops the η² term), and the extras'.

    >>> hebb = Averages(ax=np.array([[0.4, 0.8]]), c=np.zeros(1), aa=np.ones((1, 1)))
    >>> hebb.ax.shape  # (K, K + M)
    (1, 2)
    """

    ax: Float[Array, "K K+M"]
    c: Float[Array, "K *K"]
    aa: Float[Array, "K K"] | None
    extras: Any = None


class MeanStep(NamedTuple):
    """The mean step as a combination of the students and teachers: ⟨a ξ⟩ = G (W; B).

    For standard normal inputs G = ⟨∂a/∂x⟩ with x = (h, b), by Stein's lemma. In general it is
    ⟨v ∂a/∂x⟩, with ⟨a mean⟩ added to the teachers' columns. The rest is as in `Averages`, whose ax
    is G C. Unlike ax, G gives the step's overlap with any other vector, and so serves every world.

    >>> unit = jd.SCM(eta=1, K=1, M=1, activation="linear")  # its a is b − h
    >>> unit.mean_step(unit.start()).G.tolist()
    [[-1.0, 1.0]]
    """

    G: Float[Array, "K K+M"]
    c: Float[Array, "K *K"]
    aa: Float[Array, "K K"] | None
    extras: Any = None
    # ⟨a mean⟩, the part of G that a spectrum does not weight with its variances. None is zero.
    on_means: Float[Array, "K M"] | None = None

    def averages(self, state: State) -> Averages:
        ax = product(self.G, state.covariance) + unweighted_part(self.on_means, state)
        return Averages(ax, self.c, self.aa, self.extras)


def unweighted_part(on_means: Array | None, state: State) -> Any:
    """ax − G C: the clusters' means enter ax through the overlaps, and not the covariance."""
    if on_means is None or (C := weighted_covariance_of(state)) is None:
        return 0
    return product(on_means, (gram_of(state) - C)[len(state.Q) :])


def for_each(extras: dict[str, Array], changes: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    """A change for each of the extras, of its shape and dtype."""
    changes = changes or {}
    return {
        name: jnp.broadcast_to(jnp.asarray(changes.get(name, 0)).astype(x.dtype), x.shape)
        for name, x in extras.items()
    }


class Nodes(NamedTuple):
    """Weighted examples that stand for the inputs, with the variance of each one's cluster.

    >>> model = jd.LVQ(eta=1, delta=0.1)
    >>> round(float(model.step_nodes(model.start(), 0).weights.sum()), 6)
    1.0
    """

    weights: Float[Array, " n"]
    examples: Example
    variances: Float[Array, " n"]

    def flattened(self) -> "Nodes":
        """The same nodes, with all axes of the weights merged into one."""
        count, axes = self.weights.size, self.weights.ndim
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[axes:]), self)


class Learner(AbstractConfigured):
    """The type of a model, for the modules on which `AbstractModel` builds its default methods.

    That class documents the methods.
    """

    noises: ClassVar[int]
    exchangeable: ClassVar[bool]
    observable_dims: ClassVar[dict[str, tuple[str, ...]]]

    @abc.abstractmethod
    def start(self) -> State: ...

    @abc.abstractmethod
    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step: ...

    if TYPE_CHECKING:

        def error(self, state: State, alpha: ArrayLike = 0) -> Array: ...
        def inputs(self, alpha: ArrayLike = 0) -> Inputs: ...
        def target(self, example: Example, alpha: ArrayLike = 0) -> Array: ...
        def loss(self, example: Example, state: State, alpha: ArrayLike = 0) -> Array: ...
        def predict(self, example: Example, state: State, alpha: ArrayLike = 0) -> Array: ...
        def observables(self, state: State, alpha: ArrayLike = 0) -> dict[str, Array]: ...
        def borders(self, state: State) -> list[Any]: ...
        def averages(self, state: State, alpha: ArrayLike = 0) -> Averages: ...
        def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep: ...
        def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Array: ...
        def step_nodes(self, state: State, alpha: ArrayLike = 0) -> Nodes: ...
        def traits(self) -> Traits: ...


def traits_of(model: Learner) -> Traits:
    """The learner's traits, less those that a subclass or a user's code may have made false."""
    traits = model.traits()
    if not has_user_code(model):
        return traits
    traits = traits._replace(has_idle_directions=False, is_smooth=False)
    is_users = overrides(model, "traits")
    if is_users or not is_current(model, "traits", STEP_METHODS):
        traits = traits._replace(avoids_saddles=False)
    if is_users or not is_current(model, "traits", LOSS_METHODS):
        traits = traits._replace(loss_is_error=False)
    if not is_current(model, "traits", ["start"]):
        traits = traits._replace(
            learns_from_zero=False, starts_too_symmetric=False, parted_by_labels=False
        )
    return traits


def check_has_runs(model: Learner) -> None:
    if explanation := model.traits().why_no_runs:
        raise ValueError(explanation)


def check_keeps_inputs(model: Learner) -> None:
    """Guards a built-in learner's formulas that hold only for its own `inputs`."""
    if overrides(model, "inputs") and not is_current(model, "traits", ["inputs"]):
        raise TypeError(
            f"{type(model).__name__} changes inputs, for which the inherited error and observables "
            "do not hold; define those too. Write error = jaxdrift.AbstractModel.error in the "
            "class for the mean loss"
        )


def has_method(model: Learner, name: str) -> bool:
    """Whether the learner has `loss` or `predict`, which have no defaults."""
    return callable(getattr(model, name, None))


def needs_loss(model: Learner) -> bool:
    """Whether the optimiser reads the learner's `loss`, or its mean is the error."""
    return signal_of(model) == "loss" or keeps_default(model, "error")


def has_target(model: Learner) -> bool:
    """Whether the learner has a `target` of its own, or clusters whose labels are the default."""
    return not keeps_default(model, "target") or len(inputs_of(model).priors) > 1


def with_target(model: Learner, example: Example, alpha: ArrayLike = 0) -> Example:
    """The example with its `target`.

    A learner that has none either reads none, or is for `replay` alone, whose checks it needs one
    to pass. It gets a zero.
    """
    if example.target is not None:
        return example
    target = model.target(example, alpha) if has_target(model) else jnp.int32(0)
    return example._replace(target=target)


def loss_of(model: Learner, example: Example, state: State, alpha: ArrayLike = 0) -> Any:
    return model.loss(with_target(model, example, alpha), state, alpha)


def step_of(model: Learner, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
    """The learner's `step`, with every part an array of the example's shape and dtype."""
    a, c, extras = Step(*model.step(with_target(model, example, alpha), state, alpha))
    h = example.h
    a, c = (jnp.asarray(x).astype(h.dtype) for x in (a, c))
    a, c = jnp.broadcast_to(a, h.shape), jnp.broadcast_to(c, h.shape * max(c.ndim, 1))
    return Step(a, c, for_each(state.extras, extras))


def inputs_of(model: Learner, alpha: ArrayLike = 0) -> Inputs:
    """The learner's `inputs`, as arrays of the model's dtype."""
    now = model.at(alpha)
    return Inputs(*(jnp.asarray(x, now.eta.dtype) for x in now.inputs(alpha)))
